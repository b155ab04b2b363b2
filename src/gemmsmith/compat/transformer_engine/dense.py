"""`general_gemm`, TransformerEngine's dense product."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine import ambient, checks, overlap, quantized
from gemmsmith.compat.transformer_engine.bias import bias_gradient, multiply_and_sum
from gemmsmith.compat.transformer_engine.buffers import UserBuffer
from gemmsmith.compat.transformer_engine.enums import DType, is_dtype
from gemmsmith.compat.transformer_engine.epilogue import Epilogue, Terms, addend, multiply, preactivation_dtype
from gemmsmith.compat.transformer_engine.operands import Product, product_of
from gemmsmith.compat.transformer_engine.orders import in_any_dense_order
from gemmsmith.compat.transformer_engine.outputs import is_quantized, is_quantizer, quantization_of
from gemmsmith.distributed import CommOverlapType, Communicator


@in_any_dense_order
@torch.no_grad()
def general_gemm(
    A: Any,
    B: Any,
    workspace: Tensor | torch.dtype | DType | None = None,
    layout: str = "TN",
    out: Any = None,
    bias: Tensor | None = None,
    gelu: bool = False,
    gelu_input: Tensor | None = None,
    grad: bool = False,
    accumulate: bool = False,
    *,
    out_dtype: torch.dtype | DType | None = None,
    quantization_params: Any = None,
    gelu_in: Tensor | None = None,
    alpha: float | None = 1.0,
    beta: float | None = None,
    use_split_accumulator: bool = False,
    ub: Communicator | UserBuffer | None = None,
    ub_type: CommOverlapType | None = None,
    ub_algo: CommOverlapType | None = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Any, Tensor | None, Tensor | None, Tensor | None]:
    """`B @ A.T` for layout "TN", `B @ A` for "NN" or `B.T @ A` for "NT", with leading dimensions flattened.

    It returns `(out, bias_grad, gelu_input, extra_output)`, with None for what was not asked. With
    `z = alpha * product + beta * out`, where `beta` counts only under `accumulate`, `out` is `z + bias`, or with `gelu`
    the tanh GELU of that. With `grad`, `gelu` multiplies `z` by the derivative at `gelu_input`, and `bias` asks for the
    sum of B's rows. `quantization_params` is a `Quantizer` or the name of a format, and `out` may be quantised. A dtype
    in third place is `out_dtype`. It also takes TransformerEngine's tensors and its positional orders.

    >>> weight, x = torch.ones(4, 3), torch.ones(5, 2, 3)
    >>> y, _, preactivation, _ = general_gemm(weight, x, bias=torch.ones(4), gelu=True)
    >>> y.shape, preactivation[0, 0]
    (torch.Size([5, 2, 4]), tensor([4., 4., 4., 4.]))
    """
    try:
        checks.check_flags(gelu=gelu, grad=grad, accumulate=accumulate, use_split_accumulator=use_split_accumulator)
        if is_dtype(workspace):
            out_dtype = checks.either("out_dtype", out_dtype, "a dtype in third place", workspace)
        elif workspace is not None:
            checks.check_workspace("workspace", workspace)
        gelu_input = checks.either("gelu_input", gelu_input, "gelu_in", gelu_in)
        checks.check_gelu_input(gelu_input, gelu, grad)
        alpha = checks.checked_scale("alpha", alpha)
        beta = checks.checked_scale("beta", beta, accumulate, "accumulate is False")
        margin, kind = ambient.margin(), checks.either("ub_type", ub_type, "ub_algo", ub_algo)
        transfer = overlap.transfer_of(ub, kind, bulk_overlap, extra_output)

        product = product_of(A, B, layout, shards=transfer.inner_shards(layout) if transfer else 1)
        shape, device, out_name = product.shape, product.device, "out"
        if transfer:
            shape, kept = transfer.checked(product, out, gelu_input)
            if transfer.scatters_result:
                out_name, out = "extra_output", extra_output
                if transfer.buffer and is_quantizer(quantization_params) and not is_quantized(out):
                    quantization_params = None  # TransformerEngine's modules offer one for the partial sums.
        quantization = quantization_of(quantization_params, out_name, out, shape, device)
        dtype, matrix = quantization.dtype("out_dtype", out_dtype), None
        if out is not None and quantization.out is None:
            matrix = checks.checked_matrix(out_name, out, shape, device, written=True)
            if dtype not in (None, out.dtype):
                raise TypeError(f"{out_name} is {out.dtype} and out_dtype is {dtype}; they must agree")
            dtype = out.dtype
        elif accumulate:
            raise ValueError(f"accumulate adds to out, which {'was not given' if out is None else 'is quantised'}")
        if bias is not None and grad:
            checks.check_plain("bias", bias)
        elif bias is not None:
            checks.check_tensor("bias", bias, shape[-1:], device)
        saved = None
        if gelu_input is not None:
            saved = checks.checked_matrix("gelu_input", gelu_input, shape, device, written=not grad)
    except (TypeError, ValueError):
        overlap.tell_other_ranks(ub)
        raise

    dtype, sums_b, bias_grad = dtype or product.dtype, bool(grad) and bias is not None, None
    saved_dtype = saved.dtype if saved is not None else preactivation_dtype(product, dtype, bias) if gelu else dtype
    epilogue = Epilogue(dtype, quantization.format, bool(gelu), bool(grad), saved_dtype, alpha, beta)
    added = None if bias is None or grad else addend(bias, product, epilogue)
    terms = Terms(product.left, product.right, added, matrix if beta else None, matrix, saved)
    with ambient.as_given(device, margin):
        if transfer and transfer.is_fused(product):
            result, made, b = transfer.multiply(terms, epilogue, kept, sums_b)
            bias_grad = bias_gradient(product.b if b is None else b, dtype) if sums_b else None
        elif transfer:
            with transfer.around(product, kept) as product:
                result, made, bias_grad = _multiply(product, terms._replace(left=product.left), epilogue, sums_b)
        else:
            result, made, bias_grad = _multiply(product, terms, epilogue, sums_b)
        result = quantization.finished(quantized.shaped(result, shape) if matrix is None else out)
    preactivation = quantized.shaped(made, shape) if grad or gelu_input is None else gelu_input
    return result, bias_grad, preactivation, extra_output


def _multiply(
    product: Product, terms: Terms, epilogue: Epilogue, sums_b: bool
) -> tuple[Any, Tensor | None, Tensor | None]:
    return multiply_and_sum(product, terms, epilogue) if sums_b else (*multiply(terms, epilogue), None)
