"""The two overlaps, on matrices and below autograd.

A chunk is the same range of rows in every rank's shard. So each transfer uses every link, and each product is one
batched launch that reads or writes its rows in place. Where it can, `in_kernel.py` takes the whole call instead.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gemmsmith import matmul
from gemmsmith.distributed import in_kernel
from gemmsmith.distributed.epilogue import Epilogue, widened
from gemmsmith.distributed.link import Link
from gemmsmith.distributed.rows import Operand, Rows
from gemmsmith.distributed.transfers import Wait


def gather(link: Link, shard: Rows) -> Callable[[], Rows]:
    waits = [link.transfers.all_gather(part) for part in shard.parts]
    return lambda: shard._replace(parts=tuple(wait().flatten(0, 1) for wait in waits))


def scatter(link: Link, tensor: Tensor) -> Wait:
    """Starts to send each rank its slice. The function returned sums what arrives, in fp32 or wider."""
    wait = link.transfers.all_to_all(tensor)
    return lambda: wait().sum(0, dtype=widened(tensor.dtype))


def way_of(gathers: bool, link: Link, a: Rows, b: Operand, epilogue: Epilogue) -> dict[str, bool]:
    """Returns whether the product will be one launch that overlaps, as a fact on which the ranks must agree."""
    exchange = in_kernel.exchange_for("gather" if gathers else "scatter", link, a, b, epilogue)
    return {"whether the kernel itself overlaps": bool(exchange)}


def gather_and_multiply(
    link: Link, shard: Rows, b: Operand, epilogue: Epilogue, keep: bool
) -> tuple[Tensor, Operand | None]:
    """Returns the product, and the gathered operand if it is to be kept."""
    if exchange := in_kernel.exchange_for("gather", link, shard, b, epilogue):
        return in_kernel.gather_and_multiply(link, exchange, shard, b, epilogue, keep)
    values, *scales = shard.parts
    cuts = link.cuts(len(values))
    out = values.new_empty((link.size * len(values), b.shape[1]), dtype=epilogue.out_dtype)
    if len(cuts) == 1:
        whole = gather(link, shard)().operand()
        return matmul(whole, b, out=out, **epilogue.keywords()), whole if keep else None
    scale_waits = [link.transfers.all_gather(part) for part in scales]  # Small, so they go whole and first.
    waits = [link.transfers.all_gather(values[cut]) for cut in cuts]
    scales, arrived = [wait() for wait in scale_waits], []
    for cut, wait in zip(cuts, waits, strict=True):
        arrived.append(wait())
        a = Rows((arrived[-1], *(part[:, cut] for part in scales)), shard.format).operand()
        with link.leaving_room(cut is not cuts[-1]):
            matmul(a, b, out=link.chunk(out, cut), **epilogue.keywords())
    if not keep:
        return out, None
    joined = torch.cat([part.view(torch.uint8) if shard.format else part for part in arrived], 1).view(values.dtype)
    return out, shard._replace(parts=(joined, *scales)).map(lambda part: part.flatten(0, 1)).operand()


def multiply_and_scatter(
    link: Link, a: Rows, b: Operand, epilogue: Epilogue, c: Tensor | None = None, is_beside_a_transfer: bool = False
) -> Wait:
    """Multiplies, adds `c` and sends each chunk. The function returned waits for this rank's rows of the sum."""
    if exchange := in_kernel.exchange_for("scatter", link, a, b, epilogue):
        result = in_kernel.multiply_and_scatter(link, exchange, a, b, epilogue, c)
        return lambda: result
    rows, columns = len(a.parts[0]) // link.size, b.shape[1]
    cuts, wide = link.cuts(rows), widened(epilogue.dtype)

    def send(cut: slice) -> Wait:
        with link.leaving_room(is_beside_a_transfer or cut is not cuts[0]):
            partial = matmul(
                a.map(lambda part: link.chunk(part, cut)).operand(),
                b,
                alpha=epilogue.alpha,
                c=None if c is None else link.chunk(c, cut),
                out_dtype=link.partial_dtype or wide,
                schedule=epilogue.schedule,
            )
        return scatter(link, partial.reshape(link.size, cut.stop - cut.start, columns))

    waits = [send(cut) for cut in cuts]

    def finish() -> Tensor:
        out = a.parts[0].new_empty((rows, columns), dtype=epilogue.out_dtype)
        for cut, wait in zip(cuts, waits, strict=True):
            with link.leaving_room(cut is not cuts[-1]):
                epilogue.finish(wait().to(wide), out[cut])
        return out

    return finish
