"""Turns `A`, `B` and a layout, which follow column-major cuBLAS, into the two matrices of `left @ right`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat.transformer_engine import checks, quantized, storage
from gemmsmith.formats.table import FP8_DTYPES
from gemmsmith.frontend.quantized import is_plain

Matrix = Tensor | gs.QuantizedTensor

_LAYOUTS = {"TN": "B @ A.T", "NN": "B @ A", "NT": "B.T @ A"}


class Operand(NamedTuple):
    matrix: Matrix  # Transposed if the layout says so.
    shape: tuple[int, ...]  # As it was given.
    device: torch.device  # Asking a quantised matrix for this, or for its shape, takes microseconds.
    nominal_dtype: torch.dtype | None  # Only for another library's tensor, whose dtype the caller did not choose.


class Product(NamedTuple):
    left: Matrix
    right: Matrix
    layout: str
    shape: tuple[int, ...]  # The result's, with B's leading dimensions.
    dtype: torch.dtype  # The result's, by default.
    device: torch.device

    @property
    def b(self) -> Matrix:
        """`left` before any transpose, with a row for each token."""
        return self.left.T if self.layout == "NT" else self.left

    @property
    def tokens(self) -> int:
        return self.left.shape[self.layout == "NT"]

    @property
    def is_quantized(self) -> bool:
        return not (is_plain(self.left) and is_plain(self.right))


def check_layout(layout: Any) -> None:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        error = ValueError if isinstance(layout, str) else TypeError
        raise error(f"layout must be 'TN', 'NN' or 'NT', not {layout!r}")


def product_of(a: Any, b: Any, layout: Any, names: tuple[str, str] = ("A", "B"), shards: int = 1) -> Product:
    """Checks the operands and returns their product. `shards` tensors like B will be joined along the inner size."""
    check_layout(layout)
    name_a, name_b = names
    right, a_shape, a_device, a_nominal = operand_of(name_a, a, layout == "TN", layout == "TN")
    left, b_shape, device, b_nominal = operand_of(name_b, b, layout != "NT", layout == "NT")
    if device != a_device:
        raise ValueError(f"{name_a} is on {a_device} and {name_b} on {device}; both must be on one device")
    a_rows, a_width = math.prod(a_shape[:-1]), a_shape[-1]
    depth, width = (a_width, a_rows) if layout == "TN" else (a_rows, a_width)
    inner, leading = (math.prod(b_shape[:-1]), b_shape[-1:]) if layout == "NT" else (b_shape[-1], b_shape[:-1])
    if inner * shards != depth:
        raise ValueError(
            f"{name_a} has shape {a_shape} and {name_b} has shape {b_shape}: layout={layout!r} is "
            f"{_LAYOUTS[layout]}, whose inner sizes, {inner * shards} and {depth}, must be equal"
        )
    left_is_plain, right_is_plain = is_plain(left), is_plain(right)
    if left_is_plain and right_is_plain and left.dtype != right.dtype:
        if not (a_nominal or b_nominal):
            raise TypeError(f"{name_a} is {right.dtype} and {name_b} is {left.dtype}; both must have one dtype")
        common = torch.float32 if a_nominal and b_nominal else left.dtype if a_nominal else right.dtype
        left, right = left.to(common), right.to(common)
    if left_is_plain or right_is_plain:
        dtype = left.dtype if left_is_plain else right.dtype
    elif a_nominal and b_nominal and a_nominal != b_nominal:
        dtype = torch.float32
    else:
        dtype = a_nominal or b_nominal or torch.bfloat16
    return Product(left, right, layout, (*leading, width), dtype, device)


def operand_of(name: str, given: Any, rowwise: bool, transposed: bool) -> Operand:
    if isinstance(given, tuple):
        given = _picked(name, given, rowwise)
    given, kind = storage.unwrapped(name, given, rowwise)
    if kind in storage.READABLE:
        codes, shape = storage.read(name, given, kind, rowwise, transposed)
        return Operand(codes, shape, codes._codes.device, storage.nominal_dtype(given))
    tensor, is_foreign = _admitted(name, given)
    matrix, nominal = _matrix(name, tensor, rowwise), tensor.dtype if is_foreign else None
    return Operand(matrix.T if transposed else matrix, tuple(tensor.shape), tensor.device, nominal)


def _admitted(name: str, operand: Any) -> tuple[Matrix, bool]:
    """Returns the operand, and whether another library dequantised it."""
    if isinstance(operand, gs.QuantizedTensor):
        return operand, False
    if is_foreign := checks.has_own_dequantize(operand):
        operand = operand.dequantize()
        name = f"{name}.dequantize()"
    elif not isinstance(operand, Tensor):
        raise TypeError(
            f"{name} must be a tensor, a QuantizedTensor, a (rowwise, columnwise) tuple or an object with "
            f"dequantize(), not {type(operand).__name__}"
        )
    elif operand.dtype in FP8_DTYPES and operand.ndim >= 2:
        ones = torch.ones(operand.shape[:-2], dtype=torch.float32, device=operand.device)
        return gs.QuantizedTensor.from_parts(operand, ones, "fp8"), False
    checks.check_plain(name, operand)
    if operand.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return operand, is_foreign


def _picked(name: str, pair: tuple[Any, ...], rowwise: bool) -> Any:
    if len(pair) != 2:
        raise ValueError(f"{name} is a tuple of {len(pair)}, and must be (rowwise, columnwise)")
    shapes = [tuple(form.shape) for form in pair if isinstance(form, Matrix) and form.ndim]
    if len({(torch.Size(shape[:-1]).numel(), shape[-1]) for shape in shapes}) > 1:
        raise ValueError(
            f"{name} has a rowwise form of shape {shapes[0]} and a columnwise one of {shapes[1]}; both must be the "
            "same matrix, as gs.quantize(x, format) and gs.quantize(x.T, format).T are"
        )
    if (form := pair[0 if rowwise else 1]) is None:
        raise storage.lacking(name, rowwise)
    return form


def _matrix(name: str, operand: Matrix, rowwise: bool) -> Matrix:
    if not isinstance(operand, gs.QuantizedTensor):
        return operand if operand.ndim == 2 else operand.reshape(operand.shape[:-1].numel(), operand.shape[-1])
    matrix = quantized.flattened(name, operand)
    if quantized.has_strips_along(matrix, 0 if rowwise else 1):
        wanted = "gs.quantize(x, format)" if rowwise else "gs.quantize(x.T, format).T, of x as a matrix"
        raise ValueError(
            f"{name} has {operand.format!r} blocks that do not run along the inner dimension of this layout; "
            f"give {wanted}, alone or in a (rowwise, columnwise) pair"
        )
    return matrix
