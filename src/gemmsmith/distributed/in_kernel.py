"""The two overlaps as one launch each, over symmetric memory. Copy engines move the pieces while the kernel runs.

A gather pulls from the peers' buffers, and a scatter pushes into them. The moves are enqueued after the kernel, so
that they overlap with it even where all streams share one hardware queue. Dispatch modes are set aside, since
one that skipped the launch, as selective checkpointing may, would leave the moves and the other ranks waiting.
"""

import operator

import torch
from torch import Tensor

from gemmsmith import Schedule, ScheduleError, internals, matmul
from gemmsmith.distributed import pieces
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.distributed.link import Link
from gemmsmith.distributed.rows import Operand, Rows
from gemmsmith.distributed.symmetric import SymmetricMemory
from gemmsmith.formats.packing import scale_strides
from gemmsmith.frontend.quantized import QuantizedTensor, is_plain, parts_of, wrap_parts
from gemmsmith.ir.exchange import Exchange
from gemmsmith.runtime.copy_engines import can_meet_kernels
from gemmsmith.runtime.settings import settings

_LEAST_ROWS = 256  # Of a shard. Each piece reads the weight again, which fewer rows would not pay for.
_MOST_CHUNKS, _LEAST_CHUNK_ROWS = 4, 1024  # By default. Tiles that run together should be of one piece.
_ALIGNMENT = 256  # Of each thing in a buffer.


def exchange_for(kind: str, link: Link, a: Rows, b: Operand, epilogue: Epilogue) -> Exchange | None:
    """Returns how one launch exchanges the pieces, or None if it cannot. All ranks must get the same answer."""
    first, transfers, scatters = a.parts[0], link.transfers, kind == "scatter"
    rows = len(first) // link.size if scatters else len(first)
    if not isinstance(transfers, SymmetricMemory) or link.size == 1 or rows < _LEAST_ROWS:
        return None
    if not can_meet_kernels(first.device) or settings.batch_invariant:
        return None
    if not (b.shape[1] and _can_scatter(a, b, epilogue) if scatters else first.shape[1]):
        return None
    most = min(rows, link.chunks or max(1, min(_MOST_CHUNKS, rows // _LEAST_CHUNK_ROWS)))
    chunks = next(count for count in range(most, 0, -1) if rows % count == 0)
    partial_dtype = (scatters and link.partial_dtype) or torch.float32
    return Exchange(kind, link.size, transfers.rank, chunks, transfers.timeout_ms(first.device), partial_dtype)


def _can_scatter(a: Rows, b: Operand, epilogue: Epilogue) -> bool:
    """Returns whether the kernel will take this scatter. Unlike a gather, one that it refuses has no fallback."""
    asked = epilogue.schedule or Schedule()
    streams = asked.distribution == "stream_k" or asked.whole_waves is not None
    shares_k = streams or asked.reduction or (asked.split_k or 1) > 1
    is_hoppers = asked.backend in (None, "hopper") and asked.pipeline != "simt" and not asked.warps
    if epilogue.dtype == torch.float32:  # Some of its schedules fall to Triton.
        has_kernel = not a.format and is_plain(b) and (asked.backend == "hopper" or asked == Schedule())
    else:
        has_kernel = epilogue.dtype != torch.float64
    has_kernel &= epilogue.out_dtype != torch.float64
    return has_kernel and is_hoppers and not shares_k and not settings.read().reserved_sms


def gather_and_multiply(
    link: Link, exchange: Exchange, shard: Rows, b: Operand, epilogue: Epilogue, keep: bool
) -> tuple[Tensor, Operand | None]:
    """Returns the product, and the gathered operand if it is to be kept."""
    assert isinstance(link.transfers, SymmetricMemory)
    own = shard.map(lambda part: part.unflatten(0, (exchange.chunks, -1))).operand()
    parts = _parts_in_pieces(own)
    sizes = [strides[0] * part.itemsize for part, strides in parts]
    starts = [sum(map(_aligned, (exchange.chunks * size for size in sizes[:at]))) for at in range(len(sizes) + 1)]
    wholes = [torch.empty(exchange.pieces * size, dtype=torch.uint8, device=own.device) for size in sizes]
    signals = torch.zeros(exchange.signal_count, dtype=torch.int32, device=own.device)
    first, gathered, fused = exchange.rank * exchange.chunks, [], _fused(epilogue, bool(shard.format))
    with internals.unseen_by_dispatch_modes(), link.transfers.shared(starts[-1], own.device) as peers:
        for (part, strides), whole, start in zip(parts, wholes, starts, strict=False):
            gathered.append(whole.view(part.dtype).as_strided((exchange.pieces, *part.shape[1:]), strides))
            gathered[-1][first : first + exchange.chunks].copy_(part)
            peers.own[start:].view(part.dtype).as_strided(part.shape, strides).copy_(part)
        a = wrap_parts(gathered, own._form) if isinstance(own, QuantizedTensor) else gathered[0].flatten(0, 1)
        places = zip(wholes, starts, sizes, strict=False)
        sources = [(whole.data_ptr(), peers.addresses(start), size) for whole, start, size in places]
        peers.meet()
        try:
            result: Tensor | None = pieces.multiply_arriving(exchange, a, b, fused, signals)
        except ScheduleError:
            result = None
        finally:
            peers.move(pieces.gathering_moves(exchange, signals.data_ptr(), sources))
            peers.meet_after_moves()  # After that, this rank's buffer may be written again.
    if result is None:
        result = matmul(a, b, **fused.keywords())
    if keep and isinstance(a, QuantizedTensor):
        a = shard._replace(parts=(a.codes.flatten(0, 1), a.scales.flatten(0, 1))).operand()
    # Autograd would not let a view be changed in place.
    return _finished(result.flatten(0, -2).detach(), fused, epilogue), a.detach() if keep else None


def multiply_and_scatter(
    link: Link, exchange: Exchange, a: Rows, b: Operand, epilogue: Epilogue, c: Tensor | None
) -> Tensor:
    """Returns this rank's rows of the sum over the ranks of the product and `c`."""
    assert isinstance(link.transfers, SymmetricMemory)
    rows, columns, device = len(a.parts[0]) // exchange.pieces, b.shape[1], b.device
    signal_bytes = pieces.SIGNAL_BYTES * exchange.signal_count
    start, nbytes = _aligned(signal_bytes), len(exchange.foreign_turns) * exchange.slot_bytes(rows, columns)
    outbox, operand = torch.empty(nbytes, dtype=torch.uint8, device=device), a.operand()
    fused = _fused(epilogue, True)
    with internals.unseen_by_dispatch_modes(), link.transfers.shared(start + nbytes, device) as peers:
        buffers = peers.own[:signal_bytes].view(torch.int32).zero_(), outbox, peers.own[start : start + nbytes]
        addresses = outbox.data_ptr(), peers.addresses(start), peers.addresses(0)
        peers.meet()  # Every rank is now done with its inbox, and has cleared its flags.
        result = pieces.multiply_departing(exchange, operand, b, c, fused, buffers)
        peers.move(pieces.scattering_moves(exchange, rows, columns, *addresses))
    return _finished(result, fused, epilogue)


def _fused(epilogue: Epilogue, is_reshaped: bool) -> Epilogue:
    """Returns the kernel's epilogue. A reshaped product leaves out a function, as its closure may not fit it."""
    return epilogue.before_activation() if is_reshaped and callable(epilogue.activation) else epilogue


def _finished(result: Tensor, fused: Epilogue, epilogue: Epilogue) -> Tensor:
    finished: Tensor = result if fused is epilogue else epilogue._replace(bias=None).finish(result)
    return finished


def _parts_in_pieces(own: Operand) -> list[tuple[Tensor, tuple[int, ...]]]:
    """Pairs each part of a batch of pieces with the strides at which a piece of it is one run of bytes."""
    values, *scales = parts_of(own) if isinstance(own, QuantizedTensor) else (own,)
    parts: list[tuple[Tensor, tuple[int, ...]]] = [(values, (values.shape[1] * values.shape[2], values.shape[2], 1))]
    for part in scales:
        strides = scale_strides(part.shape[1:], own._form.row)  # type: ignore[union-attr]
        parts.append((part, (max(map(operator.mul, part.shape[1:], strides)), *strides)))
    return parts


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
