"""Turns `A`, `B` and a layout, which follow column-major cuBLAS, into the two matrices of `left @ right`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat.transformer_engine import checks, quantized
from gemmsmith.frontend.quantized import is_plain

Matrix = Tensor | gs.QuantizedTensor

_LAYOUTS = {"TN": "B @ A.T", "NN": "B @ A", "NT": "B.T @ A"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Product(NamedTuple):
    left: Matrix
    right: Matrix
    b: Matrix  # `left` before any transpose, with a row for each token.
    shape: tuple[int, ...]  # The result's, with B's leading dimensions.
    dtype: torch.dtype  # The unquantised operand's, else bf16.

    @property
    def device(self) -> torch.device:
        return self.left.device

    @property
    def is_quantized(self) -> bool:
        return not (is_plain(self.left) and is_plain(self.right))


def product_of(a: Any, b: Any, layout: Any, names: tuple[str, str] = ("A", "B")) -> Product:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        error = ValueError if isinstance(layout, str) else TypeError
        raise error(f"layout must be 'TN', 'NN' or 'NT', not {layout!r}")
    (name_a, name_b), rowwise = names, (layout == "TN", layout != "NT")
    (a, a_is_foreign), (b, b_is_foreign) = map(_admitted, names, (a, b), rowwise)
    if a.device != b.device:
        raise ValueError(f"{name_a} is on {a.device} and {name_b} on {b.device}; both must be on one device")
    if is_plain(a) and is_plain(b) and a.dtype != b.dtype:
        if not (a_is_foreign or b_is_foreign):
            raise TypeError(f"{name_a} is {a.dtype} and {name_b} is {b.dtype}; both must have one dtype")
        common = torch.float32 if a_is_foreign and b_is_foreign else b.dtype if a_is_foreign else a.dtype
        a, b = a.to(common), b.to(common)
    flat_a, flat_b = map(_matrix, names, (a, b), rowwise)
    left, right = flat_b.T if layout == "NT" else flat_b, flat_a.T if layout == "TN" else flat_a
    if left.shape[1] != right.shape[0]:
        raise ValueError(
            f"{name_a} has shape {tuple(a.shape)} and {name_b} has shape {tuple(b.shape)}: layout={layout!r} is "
            f"{_LAYOUTS[layout]}, whose inner sizes, {left.shape[1]} and {right.shape[0]}, must be equal"
        )
    shape = (*(b.shape[-1:] if layout == "NT" else b.shape[:-1]), right.shape[1])
    dtype = a.dtype if is_plain(a) else b.dtype if is_plain(b) else torch.bfloat16
    return Product(left, right, flat_b, shape, dtype)


def _admitted(name: str, operand: Any, rowwise: bool) -> tuple[Matrix, bool]:
    """Returns the operand, and whether another library dequantised it, to a dtype that the caller did not choose."""
    if isinstance(operand, tuple):
        operand = _picked(name, operand, rowwise)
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
    elif operand.dtype in _FP8 and operand.ndim >= 2:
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
        raise ValueError(f"{name} has no {'rowwise' if rowwise else 'columnwise'} form, which this layout needs")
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
