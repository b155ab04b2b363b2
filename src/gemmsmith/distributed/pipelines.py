"""The two overlaps, on matrices and below autograd.

A chunk is the same range of rows in every rank's shard. So each transfer uses every link, and each product is one
batched launch that reads or writes its rows in place.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith import matmul, reserve_sms
from gemmsmith.distributed.epilogue import Epilogue, widened
from gemmsmith.distributed.rows import Operand, Rows
from gemmsmith.distributed.transfers import Transfers, Wait
from gemmsmith.runtime.settings import settings

_TILE_ROWS = 128
_MOST_CHUNKS, _LEAST_CHUNK_ROWS = 4, 256  # By default.


class Link(NamedTuple):
    """A communicator's settings, with the defaults for one device."""

    transfers: Transfers
    size: int
    chunks: int | None
    reserved_sms: int
    partial_dtype: torch.dtype | None

    def cuts(self, rows: int) -> list[slice]:
        """Returns the ranges of one shard's rows that travel together, in whole tiles where there are enough."""
        count = self.chunks or (min(_MOST_CHUNKS, rows // _LEAST_CHUNK_ROWS) if self.size > 1 else 1)
        count = max(1, min(count, rows))
        unit = _TILE_ROWS if rows >= count * _TILE_ROWS else 1
        starts = [rows // unit * index // count * unit for index in range(count)]
        return [slice(*pair) for pair in pairwise([*starts, rows])]

    def leaving_room(self, in_flight: bool = True) -> AbstractContextManager[None]:
        needed = in_flight and self.reserved_sms > settings.reserved_sms
        return reserve_sms(self.reserved_sms) if needed else nullcontext()

    def by_rank(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (self.size, len(tensor) // self.size))

    def chunk(self, tensor: Tensor, cut: slice) -> Tensor:
        """Returns that range of every rank's rows. A lone chunk stays a matrix, so that small shards fill a tile."""
        return tensor if (cut.stop - cut.start) * self.size == len(tensor) else self.by_rank(tensor)[:, cut]


def gather(link: Link, shard: Rows) -> Callable[[], Rows]:
    waits = [link.transfers.all_gather(part) for part in shard.parts]
    return lambda: shard._replace(parts=tuple(wait().flatten(0, 1) for wait in waits))


def scatter(link: Link, tensor: Tensor) -> Wait:
    """Starts to send each rank its slice. The function returned sums what arrives, in fp32 or wider."""
    wait = link.transfers.all_to_all(tensor)
    return lambda: wait().sum(0, dtype=widened(tensor.dtype))


def gather_and_multiply(
    link: Link, shard: Rows, b: Operand, epilogue: Epilogue, keep: bool
) -> tuple[Tensor, Operand | None]:
    """Returns the product, and the gathered operand if it is to be kept."""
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


def multiply_and_scatter(link: Link, a: Rows, b: Operand, epilogue: Epilogue, c: Tensor | None = None) -> Wait:
    """Multiplies, adds `c` and sends each chunk. The function returned waits for this rank's rows of the sum."""
    rows, columns = len(a.parts[0]) // link.size, b.shape[1]
    cuts, wide = link.cuts(rows), widened(epilogue.dtype)

    def send(cut: slice) -> Wait:
        with link.leaving_room(cut is not cuts[0]):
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
