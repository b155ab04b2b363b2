"""`general_grouped_gemm`, TransformerEngine's list of products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine import checks, quantized
from gemmsmith.compat.transformer_engine.epilogue import (
    Epilogue,
    Terms,
    addend,
    as_given,
    bias_gradient,
    multiply_groups,
    preactivation_dtype,
)
from gemmsmith.compat.transformer_engine.operands import Product, product_of
from gemmsmith.compat.transformer_engine.orders import in_any_order

_ROWS_OF_ONES = 8  # Fewer are not aligned for TMA, and a lone one has no layout beside a lone token.


@in_any_order
@torch.no_grad()
def general_grouped_gemm(
    A_list: Sequence[Any],
    B_list: Sequence[Any],
    workspace_list: Sequence[Tensor] | None = None,
    layout: str = "TN",
    out_list: Sequence[Tensor] | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    quantization_params: str | Sequence[str | None] | None = None,
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    gelu_input: Sequence[Tensor] | None = None,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[Tensor] | None = None,
    use_bias: bool | None = None,
    use_split_accumulator: bool = False,
    D_dtype: torch.dtype | None = None,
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
    checks.check_dtype("out_dtype", out_dtype)
    checks.check_dtype("D_dtype", D_dtype)
    checks.check_gelu_input(gelu_input, gelu, grad)
    products = _products(A_list, B_list, layout, m_splits)
    if not products:
        return [], [], []
    first, nothing = products[0], [torch.empty(0, device=products[0].device)] * len(products)
    format = _format(quantization_params, products)
    if format and (out_list is not None or single_output):
        raise ValueError("quantization_params makes a new tensor for each group; leave out out_list and single_output")
    if accumulate and out_list is None:
        raise ValueError("accumulate adds to out_list, which was not given")
    use_bias = bias is not None if use_bias is None else use_bias
    biases = _biases(bias, products) if use_bias and not grad else None

    # TransformerEngine's modules pass the activations' dtype as out_dtype even beside fp32 gradients.
    dtype = D_dtype or out_dtype or first.dtype
    if out_list is None and single_output:
        out_list = [torch.empty(_joined_shape(products), dtype=dtype, device=first.device)]
    outs = _matrices("out_list", out_list, products, single_output, written=True)
    dtype = outs[0].dtype if outs else dtype
    if D_dtype not in (None, dtype):
        raise TypeError(f"out_list is {dtype} and D_dtype is {D_dtype}; they must agree")
    saved_dtype = preactivation_dtype(first, dtype, bias[0] if biases and bias else None)
    if gelu and single_output and gelu_input is None:
        gelu_input = [torch.empty(out_list[0].shape, dtype=saved_dtype, device=first.device)]  # type: ignore[index]
    saved = _matrices("gelu_input", gelu_input, products, single_output, written=not grad)

    epilogue = Epilogue(dtype, format, bool(gelu), bool(grad), saved[0].dtype if saved else saved_dtype, beta=1.0)
    columns = biases, outs if accumulate else None, outs, saved
    groups = [
        Terms(product.left, product.right, *(column[index] if column else None for column in columns))
        for index, product in enumerate(products)
    ]
    sums_b = grad and use_bias
    if sums_b and layout == "NT" and not (gelu or format or any(product.is_quantized for product in products)):
        groups += _summing_groups(groups, dtype)
    with as_given(first.device):
        results, made = multiply_groups(groups, epilogue)
        if sums_b:
            bias = [row[0] for row in results[len(products) :]] or [
                bias_gradient(product.b, dtype) for product in products
            ]

    def shaped(matrices: Sequence[Any]) -> list[Any]:
        return [quantized.shaped(matrix, product.shape) for matrix, product in zip(matrices, products, strict=False)]

    preactivations = (gelu_input or shaped(made)) if made else nothing
    return out_list or shaped(results), bias if use_bias and bias else nothing, preactivations


def _check_list(name: str, given: Any, count: int | None = None) -> None:
    if not isinstance(given, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(given).__name__}")
    if count is not None and len(given) != count:
        raise ValueError(f"{name} has length {len(given)} and must have {count}")


def _products(a_list: Any, b_list: Any, layout: Any, m_splits: Any) -> list[Product]:
    _check_list("A_list", a_list)
    _check_list("B_list", b_list, len(a_list))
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
        _check_list("m_splits", m_splits)
        if list(m_splits) != (rows := [len(product.b) for product in products]):
            raise ValueError(f"m_splits is {list(m_splits)} and must count the rows in B_list, {rows}")
    return products


def _format(given: Any, products: Sequence[Product]) -> str | None:
    if isinstance(given, list | tuple):
        _check_list("quantization_params", given, len(products))
        if any(format != given[0] for format in given):
            raise ValueError("quantization_params must be the same for all groups")
        given = given[0]
    for product in products if given is not None else ():
        quantized.check_format("quantization_params", given, product.shape)
    return given  # type: ignore[no-any-return]


def _check_one_dtype(name: str, tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(f"{name}[{index}] is {tensor.dtype} and {name}[0] is {tensors[0].dtype}; they must agree")


def _biases(bias: Any, products: Sequence[Product]) -> list[Tensor]:
    _check_list("bias", bias, len(products))
    for index, product in enumerate(products):
        checks.check_tensor(f"bias[{index}]", bias[index], product.shape[-1:], product.device)
    _check_one_dtype("bias", bias)
    return list(map(addend, bias, products))


def _joined_shape(products: Sequence[Product]) -> tuple[int, int]:
    if len(widths := {product.shape[-1] for product in products}) > 1:
        raise ValueError(f"single_output needs results of one width, and these have {sorted(widths)}")
    return sum(len(product.left) for product in products), widths.pop()


def _matrices(
    name: str, tensors: Any, products: Sequence[Product], single: bool, *, written: bool
) -> Sequence[Tensor] | None:
    """Returns a checked matrix for each group, of its result's shape."""
    if tensors is None:
        return None
    _check_list(name, tensors, 1 if single else len(products))
    device = products[0].device
    if single:
        (whole,), (rows, width) = tensors, _joined_shape(products)
        checks.check_plain(f"{name}[0]", whole)
        fits = whole.shape[-1:] == (width,) and whole.shape[:-1].numel() == rows
        matrix = checks.checked_matrix(
            f"{name}[0]", whole, whole.shape if fits else (rows, width), device, written=written
        )
        return matrix.split([len(product.left) for product in products])  # type: ignore[no-any-return]
    matrices = [
        checks.checked_matrix(f"{name}[{index}]", tensors[index], product.shape, device, written=written)
        for index, product in enumerate(products)
    ]
    _check_one_dtype(name, matrices)
    return matrices


def _summing_groups(groups: Sequence[Terms], dtype: torch.dtype) -> list[Terms]:
    """Returns groups that multiply each B by a row of ones, for its bias gradient. In "NT" they join one launch."""
    rows: list[Any] = [terms.left.T for terms in groups]
    ones = rows[0].new_ones(max(map(len, rows)), _ROWS_OF_ONES)
    widths = [b.shape[1] for b in rows]
    sums = ones.new_zeros((_ROWS_OF_ONES, sum(widths)), dtype=dtype).split(widths, 1)
    c, out = groups[0].c, groups[0].out
    return [
        Terms(ones[: len(b)].T, b, None, None if c is None else total, None if out is None else total)
        for b, total in zip(rows, sums, strict=True)
    ]
