"""The products whose kernels wait and signal, and the moves that meet them. Nothing here knows a process group."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.dense import product
from gemmsmith.api.epilogues import activated
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.distributed.rows import Operand
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import Terms, check_dtype, check_tensors, operand_dtype
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.exchange import SUM_RANKS, Exchange
from gemmsmith.ir.program import Node
from gemmsmith.runtime.copy_engines import Copy, Move

SIGNAL_BYTES = 4


def multiply_arriving(exchange: Exchange, a: Operand, b: Operand, epilogue: Epilogue, signals: Tensor) -> Tensor:
    """Launches the product of `a`, a matrix or a batch of pieces, of which only this rank's need be there yet."""
    result: Tensor = call(_all_gather_matmul, (a, b, *_terms(epilogue), exchange, signals))
    return result


def multiply_departing(
    exchange: Exchange, a: Operand, b: Operand, c: Tensor | None, epilogue: Epilogue, buffers: Sequence[Tensor]
) -> Tensor:
    """Launches the product, and returns this rank's rows of its sum. `buffers` are as `exchange.names`."""
    result: Tensor = call(_matmul_reduce_scatter, (a, b, c, *_terms(epilogue), exchange, *buffers))
    return result


def gathering_moves(exchange: Exchange, signals: int, parts: Sequence[tuple[int, Sequence[int], int]]) -> list[Move]:
    """Returns the moves that pull each foreign piece and set its flag.

    Each of `parts` has the address of all the pieces, that of each rank's own ones, and the bytes of a piece.
    """
    moves = []
    for turn in exchange.foreign_turns:
        rank, chunk = divmod(piece := exchange.piece_at(turn), exchange.chunks)
        copies = [Copy(whole + piece * size, shards[rank] + chunk * size, size) for whole, shards, size in parts]
        moves.append(Move(copies, signals + SIGNAL_BYTES * turn))
    return moves


def scattering_moves(
    exchange: Exchange, rows: int, columns: int, outbox: int, inboxes: Sequence[int], signals: Sequence[int]
) -> list[Move]:
    """Returns the moves that push each foreign piece to its owner, once the kernel has counted it.

    A piece has these rows and columns. `inboxes` and `signals` have each rank's address.
    """
    size, squares, moves = exchange.slot_bytes(rows, columns), exchange.squares(rows, columns), []
    for turn in exchange.foreign_turns:
        owner = exchange.piece_at(turn) // exchange.chunks
        copy = Copy(inboxes[owner] + turn * size, outbox + turn * size, size)
        counter = signals[exchange.rank] + SIGNAL_BYTES * exchange.count_at(turn)
        moves.append(Move([copy], signals[owner] + SIGNAL_BYTES * turn, counter, squares))
    return moves


def _terms(epilogue: Epilogue) -> tuple[Any, ...]:
    alpha = None if epilogue.alpha == 1 else epilogue.alpha
    return epilogue.bias, epilogue.activation, alpha, epilogue.out_dtype, epilogue.schedule


def _all_gather_matmul(
    recording: Recording, a: Any, b: Any, bias: Any, activation: Any, alpha: Any, out_dtype: Any, schedule: Any,
    exchange: Exchange, signals: Node,
) -> Node:  # fmt: skip
    recording.use_schedule(schedule)
    recording.exchange = exchange
    return product(recording, Terms(a, b, bias, alpha=alpha), activation, out_dtype)


def _matmul_reduce_scatter(
    recording: Recording, a: Any, b: Any, c: Any, bias: Any, activation: Any, alpha: Any, out_dtype: Any, schedule: Any,
    exchange: Exchange, signals: Node, outbox: Node, inbox: Node,
) -> Node:  # fmt: skip
    recording.use_schedule(schedule)
    recording.exchange = exchange
    total = recording.apply(SUM_RANKS, product(recording, Terms(a, b, c=c, alpha=alpha), None, out_dtype))
    if bias is not None:
        check_tensors(recording, {"a": a}, {"bias": bias})
        check_dtype("bias", bias.dtype, (operand_dtype(a, b), total.dtype, torch.float32))
        total = recording.apply("add", total, bias, dtype=total.dtype)
    return activated(recording, total, activation)
