"""`general_grouped_gemm`, TransformerEngine's list of products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine import ambient, checks, quantized
from gemmsmith.compat.transformer_engine.bias import bias_gradient, can_share_launch, multiply_groups_and_sum
from gemmsmith.compat.transformer_engine.enums import DType
from gemmsmith.compat.transformer_engine.epilogue import Epilogue, Terms, addend, multiply_groups, preactivation_dtype
from gemmsmith.compat.transformer_engine.operands import Product, product_of
from gemmsmith.compat.transformer_engine.orders import in_any_grouped_order
from gemmsmith.compat.transformer_engine.outputs import Quantization, quantization_of


@in_any_grouped_order
@torch.no_grad()
def general_grouped_gemm(
    A_list: Sequence[Any],
    B_list: Sequence[Any],
    workspace_list: Sequence[Tensor] | None = None,
    layout: str = "TN",
    out_list: Sequence[Any] | None = None,
    *,
    out_dtype: torch.dtype | DType | None = None,
    quantization_params: Any = None,
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    gelu_input: Sequence[Tensor] | None = None,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[Tensor] | None = None,
    use_bias: bool | None = None,
    use_split_accumulator: bool = False,
    D_dtype: torch.dtype | DType | None = None,
    single_output: bool = False,
) -> tuple[Sequence[Any], Sequence[Tensor], Sequence[Tensor]]:
    """`general_gemm` for each pair of operands, in one launch. It also takes TransformerEngine's positional orders.

    It returns three lists, `(out, bias, gelu_input)`, with empty tensors for what was not asked. With `grad`, the
    second holds the bias gradients. `m_splits` counts the rows of each B. With `single_output`, `out_list` and
    `gelu_input` are lists of one tensor, which holds the groups' rows in order.

    >>> weights, tokens = [torch.ones(4, 3), torch.ones(4, 3)], torch.ones(7, 3).split([2, 5])
    >>> (y,), _, _ = general_grouped_gemm(weights, tokens, m_splits=[2, 5], single_output=True)
    >>> y.shape
    torch.Size([7, 4])
    """
    checks.check_flags(gelu=gelu, grad=grad, accumulate=accumulate, use_bias=use_bias, single_output=single_output)
    checks.check_flags(use_split_accumulator=use_split_accumulator)
    checks.check_workspace("workspace_list", workspace_list)
    checks.check_gelu_input(gelu_input, gelu, grad)
    margin, products = ambient.margin(), _products(A_list, B_list, layout, m_splits)
    if not products:
        return [], [], []
    first, nothing = products[0], [torch.empty(0, device=products[0].device)] * len(products)
    quantizations = _quantizations(quantization_params, out_list, products, single_output)
    quantization = quantizations[0]
    if accumulate and (out_list is None or quantization.rounds):
        raise ValueError(
            f"accumulate adds to out_list, which {'was not given' if out_list is None else 'is quantised'}"
        )
    use_bias = bias is not None if use_bias is None else use_bias
    biases = _checked_biases(bias, products) if use_bias and not grad else None

    # TransformerEngine's modules pass the activations' dtype as out_dtype even beside fp32 gradients.
    forced = None if D_dtype is None else quantization.dtype("D_dtype", D_dtype)
    asked = quantization.dtype("out_dtype", out_dtype)
    dtype = forced or asked or first.dtype
    if out_list is None and single_output:
        out_list = [torch.empty(_joined_shape(products), dtype=dtype, device=first.device)]
    outs = None if quantization.rounds else _matrices("out_list", out_list, products, single_output, written=True)
    dtype = outs[0].dtype if outs else dtype
    if forced not in (None, dtype):
        raise TypeError(f"out_list is {dtype} and D_dtype is {forced}; they must agree")
    saved_dtype = preactivation_dtype(first, dtype, biases[0] if biases else None)
    if gelu and single_output and gelu_input is None:
        gelu_input = [torch.empty(out_list[0].shape, dtype=saved_dtype, device=first.device)]  # type: ignore[index]
    saved = _matrices("gelu_input", gelu_input, products, single_output, written=not grad)

    saved_dtype = saved[0].dtype if saved else saved_dtype
    epilogue = Epilogue(dtype, quantization.format, bool(gelu), bool(grad), saved_dtype, beta=1.0)
    added = biases and [addend(term, product, epilogue) for term, product in zip(biases, products, strict=True)]
    columns = added, outs if accumulate else None, outs, saved
    groups = [
        Terms(product.left, product.right, *(column[index] if column else None for column in columns))
        for index, product in enumerate(products)
    ]

    def shaped(matrices: Sequence[Any]) -> list[Any]:
        return [quantized.shaped(matrix, product.shape) for matrix, product in zip(matrices, products, strict=True)]

    made: list[Tensor] = []
    with ambient.as_given(first.device, margin):
        if grad and use_bias and can_share_launch(products, epilogue):
            results, bias = multiply_groups_and_sum(groups, epilogue)
        else:
            bias = [bias_gradient(product.b, dtype) for product in products] if grad and use_bias else bias
            results, made = multiply_groups(groups, epilogue)
        if out_list is None or any(one.rounds or one.debugger for one in quantizations):
            results = [one.finished(result) for one, result in zip(quantizations, shaped(results), strict=True)]
    preactivations = (gelu_input or shaped(made)) if made else nothing
    return out_list or results, bias if use_bias and bias else nothing, preactivations


def _products(a_list: Any, b_list: Any, layout: Any, m_splits: Any) -> list[Product]:
    checks.check_list("A_list", a_list)
    checks.check_list("B_list", b_list, len(a_list))
    products = [
        product_of(a, b, layout, (f"A_list[{index}]", f"B_list[{index}]"))
        for index, (a, b) in enumerate(zip(a_list, b_list, strict=True))
    ]
    for index, product in enumerate(products):
        if product.dtype != products[0].dtype:
            raise TypeError(f"A_list[{index}] and B_list[{index}] are {product.dtype}, and group 0 {products[0].dtype}")
        if product.device != products[0].device:
            raise ValueError(f"A_list[{index}] is on {product.device} and A_list[0] on {products[0].device}")
    if m_splits is not None:
        m_splits = m_splits.tolist() if isinstance(m_splits, Tensor) and m_splits.is_cpu else m_splits
        checks.check_list("m_splits", m_splits)
        if list(m_splits) != (rows := [product.tokens for product in products]):
            raise ValueError(f"m_splits is {list(m_splits)} and must count the rows in B_list, {rows}")
    return products


def _quantizations(given: Any, out_list: Any, products: Sequence[Product], single: bool) -> list[Quantization]:
    if isinstance(given, list | tuple):
        checks.check_list("quantization_params", given, len(products))
    else:
        given = [given] * len(products)
    outs = [None] * len(products)
    if out_list is not None and not single:
        checks.check_list("out_list", outs := out_list, len(products))
    found = [
        quantization_of(params, f"out_list[{index}]", outs[index], product.shape, product.device)
        for index, (params, product) in enumerate(zip(given, products, strict=True))
    ]
    if any((one.format, one.rounds) != (found[0].format, found[0].rounds) for one in found):
        raise ValueError("quantization_params and out_list must quantise all groups or none, and name one format")
    if single and found[0].rounds:
        raise ValueError("quantization_params makes a tensor for each group; leave out single_output")
    return found


def _check_one_dtype(name: str, tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(f"{name}[{index}] is {tensor.dtype} and {name}[0] is {tensors[0].dtype}; they must agree")


def _checked_biases(bias: Any, products: Sequence[Product]) -> list[Tensor]:
    checks.check_list("bias", bias, len(products))
    for index, product in enumerate(products):
        checks.check_tensor(f"bias[{index}]", bias[index], product.shape[-1:], product.device)
    _check_one_dtype("bias", bias)
    return list(bias)


def _joined_shape(products: Sequence[Product]) -> tuple[int, int]:
    if len(widths := {product.shape[-1] for product in products}) > 1:
        raise ValueError(f"single_output needs results of one width, and these have {sorted(widths)}")
    return sum(product.left.shape[0] for product in products), widths.pop()


def _matrices(
    name: str, tensors: Any, products: Sequence[Product], single: bool, *, written: bool
) -> Sequence[Tensor] | None:
    """Returns a checked matrix for each group, of its result's shape."""
    if tensors is None:
        return None
    checks.check_list(name, tensors, 1 if single else len(products))
    device = products[0].device
    if single:
        (whole,), (rows, width) = tensors, _joined_shape(products)
        checks.check_plain(f"{name}[0]", whole)
        fits = whole.shape[-1:] == (width,) and whole.shape[:-1].numel() == rows
        matrix = checks.checked_matrix(
            f"{name}[0]", whole, whole.shape if fits else (rows, width), device, written=written
        )
        return matrix.split([product.left.shape[0] for product in products])  # type: ignore[no-any-return]
    matrices = [
        checks.checked_matrix(f"{name}[{index}]", tensors[index], product.shape, device, written=written)
        for index, product in enumerate(products)
    ]
    _check_one_dtype(name, matrices)
    return matrices
