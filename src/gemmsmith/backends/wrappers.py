"""Work in PyTorch that comes before a bound Gemm's launch, on any back end."""

import itertools
import os
from collections.abc import Sequence

import torch

from gemmsmith.backends.protocol import Runner
from gemmsmith.backends.reference import offsets_of, values_of, view
from gemmsmith.ir.gemm import OFFSETS, Gemm
from gemmsmith.planning.gpus import HOST, INTERPRETER
from gemmsmith.planning.plan import Plan


def after_dequantizing(run: Runner, plan: Plan, plain: Gemm) -> Runner:
    """Gives `run`, which is bound for `plain`, copies of the operands that no kernel can take as codes."""
    gemm, names = plan.gemm, plan.gemm.names
    copies = [operand for operand in plain.operands if operand.side in plan.dequantized]

    def dequantize_and_run(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        named = dict(zip(names, tensors, strict=True))
        for name, _, layout, *_ in copies:
            values = values_of(gemm, named, gemm.named[name], layout.dtype)
            named[name] = values.new_empty(layout.padded_bytes(gemm.batch) // layout.dtype.itemsize)
            view(named[name], layout, gemm.batch).copy_(values)
        run(plain.in_launch_order(named), scalars)

    return dequantize_and_run


def checking_offsets(run: Runner, plan: Plan) -> Runner:
    """Checks the offsets where the host can read them for free, or in a debug run. Kernels only clamp them."""
    gemm = plan.gemm
    assert gemm.ragged
    place, size, on_host = gemm.names.index(OFFSETS), getattr(gemm, gemm.ragged.axis), plan.gpu in (HOST, INTERPRETER)
    if not on_host and "GEMMSMITH_DEBUG" not in os.environ:  # Looking at each call would cost a microsecond.
        return run

    def check_and_run(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        offsets = tensors[place]
        debug = os.environ.get("GEMMSMITH_DEBUG") == "1"
        if on_host or (debug and not (offsets.is_cuda and torch.cuda.is_current_stream_capturing())):
            ends = offsets_of(offsets, gemm).tolist()
            for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
                if not begin <= end <= size:
                    raise ValueError(
                        f"offsets[{group}] is {end} and must be from {begin} to {size}: offsets are cumulative ends"
                    )
        run(tensors, scalars)

    return check_and_run
