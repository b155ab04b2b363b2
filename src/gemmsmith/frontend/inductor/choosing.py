"""Decides which products stay with PyTorch, and whether a region's program is better than its nodes."""

import math

import torch
from torch import fx

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.calls import Call
from gemmsmith.frontend.inductor.graphs import name_of, value_of
from gemmsmith.frontend.inductor.hints import hint, stand_in
from gemmsmith.frontend.inductor.regions import Region
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import dtype_name
from gemmsmith.passes.steps import Launch, TorchCall
from gemmsmith.planning.gpus import Gpu
from gemmsmith.runtime.executable import planned
from gemmsmith.runtime.settings import Settings

_SMALLEST_SIDE = 32  # Of a batch's matrices. Triton's tile of smaller ones is nearly all padding.
_COPIES = ("copy", "put", "zeros", "reduce")


def described(product: fx.Node) -> str:
    if name_of(product) == graphs.OURS:
        return "a call of gemmsmith's"
    a, b = (stand_in(value_of(operand)) for operand in graphs.operands_of(product))
    return f"{name_of(product)} of {dtype_name(a.dtype)}{list(a.shape)} by {list(b.shape)}"


def expected_loss(product: fx.Node, gpu: Gpu) -> str | None:
    """Says why PyTorch would run a product faster, whatever fuses with it."""
    if name_of(product) == graphs.OURS:
        return None
    a, b = (stand_in(value_of(operand)) for operand in graphs.operands_of(product))
    if not gpu.usable_backends:
        return f"gemmsmith has no kernels for the {gpu.name}"
    if a.dtype == torch.float64 or (a.dtype == torch.float32 and not gpu.runs_hopper):
        return f"PyTorch's kernels for {dtype_name(a.dtype)} are faster"
    if name_of(product) == "_scaled_mm" and (product.kwargs.get("use_fast_accum") or True in product.args[7:]):
        return "use_fast_accum makes PyTorch's kernel faster, and less accurate"
    if not gpu.runs_hopper and a.ndim == 3 and len(a) > 1 and max(a.shape[1], b.shape[-1]) < _SMALLEST_SIDE:
        return "its matrices would fill little of a tile"
    return "it is empty" if 0 in (*a.shape, *b.shape) else None


def fuses(region: Region) -> bool:
    return any(
        not (graphs.is_view(node) or graphs.is_product(node)) for node in region.members if name_of(node) != "getitem"
    )


def needs_further_work(call: Call, region: Region, settings: Settings) -> bool:
    """Whether the program copies a tensor, or multiplies more than the graph does, where Inductor need not."""
    lowered, _ = planned(call.program, call.tensors, call.sizes, settings, call.gpu, own_memory=True)
    if any(isinstance(step, TorchCall) and step.operation in _COPIES for step in lowered.steps):
        return True
    gemms = [step.kernel for step in lowered.steps if isinstance(step, Launch) and isinstance(step.kernel, Gemm)]
    if any(name_of(node) == graphs.OURS for node in region.members):
        return False
    wanted = sum(_flops(node) for node in region.members if graphs.is_product(node))
    return any(gemm.k == 0 for gemm in gemms) or sum(gemm.flops for gemm in gemms) > wanted


def _flops(product: fx.Node) -> int:
    a, result = value_of(graphs.operands_of(product)[0]), value_of(product)
    return 2 * math.prod(map(hint, (*a.shape, result.shape[-1])))
