"""Gives the one kernel of a lowered program its exchange: a batch of pieces, and the buffers that ranks share."""

from dataclasses import replace

from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.gemm import Gemm, GemmTensor
from gemmsmith.passes.lower import Lowered
from gemmsmith.passes.steps import Allocate, Launch, Step, View


def with_exchange(lowered: Lowered, exchange: Exchange) -> Lowered | None:
    """Returns None unless the program ends in one product. Nothing may precede a gather's, since it would not wait."""
    work = [step for step in lowered.steps if not isinstance(step, Allocate | View)]
    if not work or not isinstance(launch := work[-1], Launch) or not isinstance(launch.kernel, Gemm):
        return None
    if (len(work) > 1 and not exchange.scatters) or not (gemm := _in_pieces(launch.kernel, exchange)):
        return None
    buffers = dict(zip(exchange.names, range(lowered.inputs - len(exchange.names), lowered.inputs), strict=True))
    exchanging = launch._replace(kernel=gemm, tensors=(launch.tensors[0] | buffers,))
    steps = [exchanging if step is launch else _with_own_rows(step, launch, exchange) for step in lowered.steps]
    return Lowered.of(steps, lowered.inputs, lowered.outputs)


def _in_pieces(gemm: Gemm, exchange: Exchange) -> Gemm | None:
    is_plain = not (gemm.grouping or gemm.is_joined or gemm.is_empty) and len(gemm.products) == len(gemm.outputs) == 1
    spans_rows = any(tensor.layout.partial or (tensor.side != "b" and tensor.block[0] > 1) for tensor in gemm.tensors)
    if not is_plain or spans_rows:
        return None
    if gemm.batch == (exchange.pieces,) and not exchange.scatters:
        return replace(gemm, exchange=exchange)
    if gemm.batches > 1 or gemm.m % exchange.pieces or gemm.quantized_outputs:
        return None
    rows = gemm.m // exchange.pieces

    def cut(tensor: GemmTensor) -> GemmTensor:
        layout = tensor.layout
        if tensor.side == "b":
            return tensor._replace(layout=layout._replace(batch_strides=(0, 0)))
        piece, is_own = rows * layout.row_stride, exchange.scatters and tensor.role == "output"
        strides = piece * exchange.chunks * (not is_own), piece * (exchange.chunks > 1)
        layout = layout._replace(rows=rows, row_stride=layout.row_stride * (rows > 1), batch_strides=strides)
        return tensor._replace(layout=layout)

    batch = exchange.ranks, exchange.chunks
    return replace(gemm, batch=batch, tensors=tuple(map(cut, gemm.tensors)), exchange=exchange)


def _with_own_rows(step: Step, launch: Launch, exchange: Exchange) -> Step:
    """The result of a scatter has only this rank's rows."""
    if not (exchange.scatters and isinstance(step, Allocate) and step.slot in launch.written):
        return step
    rows, columns = step.layout.shape
    return step._replace(layout=step.layout._replace(shape=(rows // exchange.ranks, columns)))
