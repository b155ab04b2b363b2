"""The `overlap` suite: one rank's kernels that wait and signal, for Llama-3-70B's MLP over eight ranks.

One GPU has no peer, so pinned host memory stands in for them. Its link is slower, so only the start of each piece is
moved: as much as makes the whole transfer take a given share of the product's time. The rest is already in place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.workload import normal
from gemmsmith.distributed import pieces
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.layout import dtype_name
from gemmsmith.runtime import copy_engines, timing
from gemmsmith.runtime.copy_engines import Move

RANKS, TOKENS, HIDDEN, INNER = 8, 8192, 8192, 28672 // 8
SHARES = {"a third": 1 / 3, "two thirds": 2 / 3, "all": 1.0}

_RANK, _TIMEOUT_MS = 3, 5000
_TRIAL_BYTES, _PAGE = 4 << 20, 4096  # Of a piece.


class Overlap(NamedTuple):
    case: str
    product_us: float  # The plain one's.
    transfer_us: float
    us: float

    @property
    def ratio(self) -> float:
        """The time over the longer of the product, and the transfer plus the product of one piece."""
        return self.us / max(self.product_us, self.transfer_us + self.product_us / RANKS)


class _Setting(NamedTuple):
    name: str
    plain: Callable[[], Tensor]
    launch: Callable[[], Tensor]
    moves: Sequence[Move]  # Of whole pieces.
    signals: Tensor
    piece_bytes: int


def rows(seconds: float, schedule: gs.Schedule | None = None) -> Iterator[Overlap]:
    yield from _measure(*_gathering(schedule), seconds)
    for dtype in (torch.float32, torch.bfloat16):
        yield from _measure(*_scattering(dtype, schedule), seconds)


def _gathering(schedule: gs.Schedule | None) -> tuple[_Setting, Tensor]:
    """Returns the setting, and the host's memory, which must outlive its moves."""
    exchange, epilogue = Exchange("gather", RANKS, _RANK, 1, _TIMEOUT_MS), _epilogue(schedule)
    x, weight, signals = normal((TOKENS, HIDDEN), "cuda"), normal((2 * INNER, HIDDEN), "cuda"), _signals(exchange)
    host, size = x.cpu().pin_memory(), x.nbytes // RANKS
    shards = [host.data_ptr() + rank * size for rank in range(RANKS)]
    moves = pieces.gathering_moves(exchange, signals.data_ptr(), [(x.data_ptr(), shards, size)])
    launch = partial(pieces.multiply_arriving, exchange, x, weight.T, epilogue, signals)
    setting = _Setting("all-gather", partial(gs.linear, x, weight), launch, moves, signals, size)
    expected = setting.plain()
    x.view(RANKS, -1)[[rank for rank in range(RANKS) if rank != _RANK]] = torch.nan
    _check(setting, expected)
    return setting, host


def _scattering(dtype: torch.dtype, schedule: gs.Schedule | None) -> tuple[_Setting, Tensor]:
    """Each piece that leaves sets the flag of one that would have come by then."""
    exchange, epilogue = Exchange("scatter", RANKS, _RANK, 1, _TIMEOUT_MS, dtype), _epilogue(schedule)
    x, weight, signals = normal((TOKENS, INNER), "cuda"), normal((HIDDEN, INNER), "cuda"), _signals(exchange)
    shape = RANKS - 1, TOKENS // RANKS, HIDDEN
    outbox, inbox = (torch.zeros(shape, dtype=dtype, device="cuda") for _ in range(2))
    host = torch.empty(shape, dtype=dtype, pin_memory=True)
    addresses = outbox.data_ptr(), [host.data_ptr()] * RANKS, [signals.data_ptr()] * RANKS
    moves = pieces.scattering_moves(exchange, TOKENS // RANKS, HIDDEN, *addresses)
    launch = partial(pieces.multiply_departing, exchange, x, weight.T, None, epilogue, (signals, outbox, inbox))
    name = f"reduce-scatter in {dtype_name(dtype)}"
    setting = _Setting(name, partial(gs.linear, x, weight), launch, moves, signals, outbox[0].nbytes)
    _check(setting, setting.plain().chunk(RANKS)[_RANK])
    inbox.copy_(outbox)  # Zeros would draw less power.
    return setting, host


def _epilogue(schedule: gs.Schedule | None) -> Epilogue:
    return Epilogue(torch.bfloat16, torch.bfloat16, schedule=schedule)


def _signals(exchange: Exchange) -> Tensor:
    return torch.zeros(exchange.signal_count, dtype=torch.int32, device="cuda")


def _check(setting: _Setting, expected: Tensor) -> None:
    result = _beside(setting, setting.launch, setting.moves, torch.cuda.Stream())
    if not (result.float() - expected).norm() <= torch.finfo(result.dtype).eps * expected.float().norm():
        raise RuntimeError(f"the {setting.name} gave a wrong result")


def _beside(
    setting: _Setting, launch: Callable[[], Tensor], moves: Sequence[Move], stream: torch.cuda.Stream
) -> Tensor:
    setting.signals.zero_()
    stream.wait_stream(torch.cuda.current_stream())
    result = launch()
    copy_engines.enqueue(moves, stream.cuda_stream)
    torch.cuda.current_stream().wait_stream(stream)
    return result


def _measure(setting: _Setting, host: Tensor, seconds: float) -> Iterator[Overlap]:
    stream = torch.cuda.Stream()

    def moving(nbytes: int) -> dict[str, list[timing.Call]]:
        moves = [move._replace(copies=[move.copies[0]._replace(nbytes=nbytes)]) for move in setting.moves]
        unprompted = [move._replace(counter=0) for move in moves]
        return {
            "transfer": [partial(_beside, setting, lambda: host, unprompted, stream)],
            "both": [partial(_beside, setting, setting.launch, moves, stream)],
        }

    setting.signals[:RANKS] = 1
    times = timing.race({"plain": [setting.plain], "ours": [setting.launch]}, seconds)
    yield Overlap(f"{setting.name}, its data all there", times["plain"], 0.0, times["ours"])
    bytes_per_us = _TRIAL_BYTES / timing.race({"transfer": moving(_TRIAL_BYTES)["transfer"]}, 0)["transfer"]
    for label, share in SHARES.items():
        nbytes = min(setting.piece_bytes, math.ceil(share * times["plain"] * bytes_per_us / _PAGE) * _PAGE)
        raced = timing.race({"plain": [setting.plain], **moving(nbytes)}, seconds)
        yield Overlap(
            f"{setting.name}, moving for {label} of the time", raced["plain"], raced["transfer"], raced["both"]
        )
