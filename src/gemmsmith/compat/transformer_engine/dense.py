"""`general_gemm`, TransformerEngine's dense product."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine import checks, overlap, quantized
from gemmsmith.compat.transformer_engine.epilogue import (
    Epilogue,
    Terms,
    addend,
    as_given,
    bias_gradient,
    multiply,
    preactivation_dtype,
)
from gemmsmith.compat.transformer_engine.operands import product_of
from gemmsmith.distributed import CommOverlapType, Communicator


@torch.no_grad()
def general_gemm(
    A: Any,
    B: Any,
    workspace: Tensor | torch.dtype | None = None,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    gelu: bool = False,
    gelu_input: Tensor | None = None,
    grad: bool = False,
    accumulate: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
    quantization_params: str | None = None,
    gelu_in: Tensor | None = None,
    alpha: float | None = 1.0,
    beta: float | None = None,
    use_split_accumulator: bool = False,
    ub: Communicator | None = None,
    ub_type: CommOverlapType | None = None,
    ub_algo: CommOverlapType | None = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Any, Tensor | None, Tensor | None, Tensor | None]:
    """`B @ A.T` for layout "TN", `B @ A` for "NN" or `B.T @ A` for "NT", with leading dimensions flattened.

    It returns `(out, bias_grad, gelu_input, extra_output)`, with None for what was not asked. With
    `z = alpha * product + beta * out`, where `beta` counts only under `accumulate`, `out` is `z + bias`, or with `gelu`
    the tanh GELU of that. With `grad`, `gelu` multiplies `z` by the derivative at `gelu_input`, and `bias` asks for the
    sum of B's rows. `quantization_params` names a format for the result. A dtype in third place is `out_dtype`.

    >>> weight, x = torch.ones(4, 3), torch.ones(5, 2, 3)
    >>> y, _, preactivation, _ = general_gemm(weight, x, bias=torch.ones(4), gelu=True)
    >>> y.shape, preactivation[0, 0]
    (torch.Size([5, 2, 4]), tensor([4., 4., 4., 4.]))
    """
    with overlap.telling_other_ranks(ub):
        checks.check_flags(gelu=gelu, grad=grad, accumulate=accumulate, use_split_accumulator=use_split_accumulator)
        if bulk_overlap:
            raise ValueError(
                "bulk_overlap=True sends a buffer that a Communicator does not have; start ub.all_gather(tensor) or "
                "ub.reduce_scatter(tensor) before the product, and call what it returns after"
            )
        if isinstance(workspace, torch.dtype):
            out_dtype = checks.either("out_dtype", out_dtype, "a dtype in third place", workspace)
        else:
            checks.check_workspace("workspace", workspace)
        checks.check_dtype("out_dtype", out_dtype)
        gelu_input = checks.either("gelu_input", gelu_input, "gelu_in", gelu_in)
        checks.check_gelu_input(gelu_input, gelu, grad)
        alpha = checks.checked_scale("alpha", alpha)
        beta = checks.checked_scale("beta", beta, accumulate, "accumulate is False")
        ub_type = checks.either("ub_type", ub_type, "ub_algo", ub_algo)

        product = product_of(A, B, layout)
        shape, device = overlap.checked_shape(product, layout, ub, ub_type, out, extra_output), product.device
        out_name, out = ("extra_output", extra_output) if ub_type is CommOverlapType.RS else ("out", out)
        terms = Terms(product.left, product.right)
        if quantization_params is not None:
            quantized.check_format("quantization_params", quantization_params, shape)
            if out is not None:
                raise ValueError(f"{out_name} cannot take the result of quantization_params, which is a new tensor")
        if out is not None:
            matrix = checks.checked_matrix(out_name, out, shape, device, written=True)
            if out_dtype not in (None, out.dtype):
                raise TypeError(f"{out_name} is {out.dtype} and out_dtype is {out_dtype}; they must agree")
            terms, out_dtype = terms._replace(out=matrix, c=matrix if beta else None), out.dtype
        elif accumulate:
            raise ValueError("accumulate adds to out, which was not given")
        if bias is not None and grad:
            checks.check_plain("bias", bias)
        elif bias is not None:
            checks.check_tensor("bias", bias, shape[-1:], device)
            terms = terms._replace(bias=addend(bias, product))
        if gelu_input is not None:
            saved = checks.checked_matrix("gelu_input", gelu_input, shape, device, written=not grad)
            terms = terms._replace(preactivation=saved)
        keeps_b = ub_type is CommOverlapType.AG and extra_output is not None
        if keeps_b:
            gathered_shape = (*shape[:-1], product.b.shape[1])
            kept = checks.checked_matrix("extra_output", extra_output, gathered_shape, device, written=True)

    dtype = out_dtype or product.dtype
    saved_dtype = preactivation_dtype(product, dtype, bias) if gelu_input is None else gelu_input.dtype
    epilogue = Epilogue(dtype, quantization_params, bool(gelu), bool(grad), saved_dtype, alpha, beta)
    sums_b, gathered = grad and bias is not None, None
    with as_given(device):
        if ub is None or ub_type is None:
            result, made = multiply(terms, epilogue)
        else:
            result, made, gathered = overlap.multiply_overlapped(ub, ub_type, terms, epilogue, keeps_b or sums_b)
        if keeps_b and gathered is not None:
            kept.copy_(gathered)
        bias_grad = bias_gradient(product.b if gathered is None else gathered, dtype) if sums_b else None
    preactivation = quantized.shaped(made, shape) if grad or gelu_input is None else gelu_input
    return quantized.shaped(result, shape) if out is None else out, bias_grad, preactivation, extra_output
