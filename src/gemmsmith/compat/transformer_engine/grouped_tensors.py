"""`general_grouped_gemm_for_grouped_tensor`, whose groups' sizes stay on the device, as in our ragged forms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.compat.transformer_engine import ambient, checks
from gemmsmith.compat.transformer_engine.grouped_storage import Grouped, grouped_of
from gemmsmith.compat.transformer_engine.operands import Matrix, check_layout, operand_of
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import Terms, affine, group_bias
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.recording import Recording
from gemmsmith.frontend.tracer.arithmetic import convert
from gemmsmith.ir.program import ORDINARY, Node, ProductOptions


class Factors(NamedTuple):
    """What follows the product. Each tensor but `bias_scale` has a row for each group."""

    alpha: Tensor | None
    beta: Tensor | None
    bias: Tensor | None
    bias_scale: Tensor | None
    accumulate: bool


@torch.no_grad()
def general_grouped_gemm_for_grouped_tensor(
    A: Any,
    B: Any,
    out: Any,
    *,
    layout: str = "TN",
    accumulate: bool = False,
    use_split_accumulator: bool = False,
    bias: Any = None,
    bias_scale: Tensor | None = None,
    grad: bool = False,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
) -> Any:
    """`general_gemm` for each group of TransformerEngine's `GroupedTensor`s, in one launch. It returns `out`.

    Each group of `out` becomes `alpha * product + beta * out + bias_scale * bias`. `alpha` and `beta` are fp32 tensors
    with one value, or one for each group; `beta` is by default 1 under `accumulate`, and otherwise 0. `bias` has a row
    for each group, and `bias_scale` a value for each row of B. In "TN" and "NN", `A` may be a list of weights, and in
    "NT", `out` may be a list of their gradients.
    """
    checks.check_flags(accumulate=accumulate, use_split_accumulator=use_split_accumulator, grad=grad)
    check_layout(layout)
    if grad and bias is not None:
        raise ValueError("grad with bias asks for a bias gradient, which only general_grouped_gemm returns")
    if bias_scale is not None and (bias is None or layout == "NT"):
        raise ValueError("bias_scale scales bias for each row of B, so it needs bias and layout 'TN' or 'NN'")
    margin, b = ambient.margin(), grouped_of("B", B, layout != "NT")
    with ambient.as_given(b.data.device, margin):
        if layout == "NT":
            a = _beside(b, grouped_of("A", A, False), same_rows=True)
            _weight_gradients(a, b, out, _factors(b, a.width, alpha, beta, bias, None, accumulate))
            return out
        weights = _weights(A, b, layout)
        if weights.shape[1] != b.width:
            raise ValueError(f"A and B have the inner sizes {weights.shape[1]} and {b.width}, which must be equal")
        target, width = _beside(b, _plain("out", out), same_rows=True), weights.shape[2]
        if target.width != width:
            raise ValueError(f"out has a width of {target.width} and must have {width}")
        factors, ends = _factors(b, width, alpha, beta, bias, bias_scale, accumulate), b.ends()
        call(_ragged, (b.matrix(ends), weights, ends, target.matrix(ends), *factors))
    return out


def _plain(name: str, tensor: Any) -> Grouped:
    if (grouped := grouped_of(name, tensor)).layout is not None:
        raise TypeError(f"{name} must be a GroupedTensor that is not quantised")
    return grouped


def _beside(b: Grouped, other: Grouped, *, same_rows: bool = False) -> Grouped:
    if other.count != b.count or other.data.device != b.data.device:
        raise ValueError(f"{other.name} must have {b.count} groups on {b.data.device}, as B has")
    if same_rows and (other.rows != b.rows or (b.data.is_cpu and other.heights() != b.heights())):
        raise ValueError(f"{other.name} must have as many rows as B, in all and in each group")
    return other


def _factors(b: Grouped, width: int, alpha: Any, beta: Any, bias: Any, bias_scale: Any, accumulate: bool) -> Factors:
    def column(name: str, tensor: Any, *counts: int) -> Tensor | None:
        if tensor is None:
            return None
        checks.check_plain(name, tensor)
        if tensor.numel() not in counts or tensor.device != b.data.device:
            raise ValueError(f"{name} must have {' or '.join(map(str, counts))} values, on {b.data.device}")
        return tensor.reshape(-1, 1).expand(counts[-1], 1)  # type: ignore[no-any-return]

    if bias is not None:
        if (bias := _beside(b, _plain("bias", bias)).data).numel() != b.count * width:
            raise ValueError(f"bias must have one row of {width} values for each group")
        bias = bias.view(b.count, width)
    alpha, beta = column("alpha", alpha, 1, b.count), column("beta", beta, 1, b.count)
    return Factors(alpha, beta, bias, column("bias_scale", bias_scale, b.rows), bool(accumulate))


def _weights(given: Any, b: Grouped, layout: str) -> Matrix:
    """Returns `[groups, K, N]`. A list is copied, unless it lies as one tensor would."""
    if not isinstance(given, list):
        return _beside(b, grouped_of("A", given, layout == "TN")).batch(layout == "TN")
    checks.check_list("A", given, b.count)
    weights = [operand_of(f"A[{index}]", one, layout == "TN", layout == "TN").matrix for index, one in enumerate(given)]
    first = weights[0]
    for index, weight in enumerate(weights):
        if (is_plain(weight), weight.shape, weight.dtype) != (is_plain(first), first.shape, first.dtype):
            raise ValueError(f"A[{index}] must have the shape, dtype and format of A[0]")
        if weight.device != b.data.device:
            raise ValueError(f"A[{index}] is on {weight.device} and B on {b.data.device}; both must be on one device")
    if not is_plain(first):
        return gs.QuantizedTensor.stack(weights)  # type: ignore[arg-type]
    if (whole := _as_one(weights)) is not None:
        return whole
    return torch.stack([weight.T for weight in weights]).mT if layout == "TN" else torch.stack(weights)


def _as_one(matrices: Sequence[Tensor]) -> Tensor | None:
    """Returns a view of all the matrices, if they follow each other at even steps in one allocation."""
    first = matrices[0]
    step = matrices[1].storage_offset() - first.storage_offset() if len(matrices) > 1 else first.numel()
    for index, matrix in enumerate(matrices):
        is_next = matrix.storage_offset() == first.storage_offset() + index * step and matrix.stride() == first.stride()
        if step < first.numel() or not is_next or matrix.untyped_storage() is not first.untyped_storage():
            return None
    return first.as_strided((len(matrices), *first.shape), (step, *first.stride()))


def _weight_gradients(a: Grouped, b: Grouped, out: Any, factors: Factors) -> None:
    shape, whole = (b.width, a.width), None
    if isinstance(out, list):
        checks.check_list("out", out, b.count)
        for index, matrix in enumerate(out):
            checks.checked_matrix(f"out[{index}]", matrix, shape, b.data.device, written=True)
            if matrix.dtype != out[0].dtype:
                raise TypeError(f"out[{index}] is {matrix.dtype} and out[0] is {out[0].dtype}; they must agree")
    elif (whole := _beside(b, _plain("out", out)).batch()).shape[1:] != shape:
        raise ValueError(f"out has groups of shape {tuple(whole.shape[1:])} and must have {shape}")
    if a.layout or b.layout:  # Each group's columnwise codes are a matrix of their own.
        heights = b.heights()
        if a.first_dims is not b.first_dims and a.heights() != heights:
            raise ValueError("A must have as many rows as B, in all and in each group")
        by_group = [None if tensor is None else list(tensor) for tensor in factors[:3]]
        targets = out if whole is None else list(whole)
        call(_listed, (b.members(heights, True), a.members(heights, False), targets, *by_group, factors.accumulate))
        return
    ends, whole = b.ends(), _as_one(out) if whole is None else whole
    target = whole
    if target is None:
        is_read = factors.accumulate or factors.beta is not None
        target = torch.stack(out) if is_read else out[0].new_empty((b.count, *shape))
    call(_ragged, (b.matrix(ends).T, a.matrix(ends), ends, target, *factors))
    if whole is None:
        internals.copy_each(out, list(target))


def _ragged(
    recording: Recording, B: Any, A: Any, first_dims: Any, out: Any,
    alpha: Any, beta: Any, bias: Any, bias_scale: Any, accumulate: Any,
) -> Node:  # fmt: skip
    recording.name = "grouped_tensor_gemm"
    product = _product(recording, Terms(B, A, offsets=first_dims), ORDINARY)
    alpha, beta, bias = (None if one is None else group_bias(recording, one, product) for one in (alpha, beta, bias))
    return _stored(recording, product, out, alpha, beta, bias, bias_scale, accumulate)


def _listed(recording: Recording, B: Any, A: Any, out: Any, alpha: Any, beta: Any, bias: Any, accumulate: Any) -> Any:
    recording.name, options, results = "grouped_tensor_gemm", ProductOptions((1,)), []
    for group, target in enumerate(out):
        factor, out_factor, addend = (None if one is None else one[group] for one in (alpha, beta, bias))
        product = _product(recording, Terms(B[group], A[group]), options)
        results.append(_stored(recording, product, target, factor, out_factor, addend, None, accumulate))
    return results


def _product(recording: Recording, terms: Terms, options: ProductOptions) -> Node:
    if not (terms.a.is_quantized or terms.b.is_quantized) and terms.a.dtype != terms.b.dtype:
        raise TypeError(f"A is {terms.b.dtype} and B is {terms.a.dtype}; both must have one dtype")
    return affine(recording, terms, torch.float32, options=options)


def _stored(
    recording: Recording, z: Node, out: Node, alpha: Any, beta: Any, bias: Any, bias_scale: Any, accumulate: bool
) -> Node:
    def times(value: Node, factor: Node | None) -> Node:
        value = convert(recording, value, torch.float32)
        return value if factor is None else recording.apply("mul", value, factor, dtype=torch.float32)

    z = times(z, alpha)
    if beta is not None:  # A factor of zero also drops a NaN that `out` held.
        is_kept = recording.apply("ne", beta, 0.0, dtype=torch.bool)
        z = recording.apply("add", z, recording.apply("where", is_kept, times(out, beta), 0.0, dtype=torch.float32))
    elif accumulate:
        z = recording.apply("add", z, times(out, None))
    if bias is not None:
        z = recording.apply("add", z, times(bias, bias_scale))
    return recording.store(convert(recording, z, out.dtype), out)
