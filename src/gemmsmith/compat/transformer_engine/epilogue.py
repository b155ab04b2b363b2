"""Runs one product, or a list of them, with what follows it. Arguments are checked matrices, below autograd."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.compat.transformer_engine.operands import Matrix, Product

_SLOPE, _CUBIC = math.sqrt(8 / math.pi), 0.044715  # GELU's tanh form is x * sigmoid(slope * (x + cubic * x^3)).
_FLAT = 12.0  # Further out the derivative is 0 or 1, and a huge square would make it NaN.


class Epilogue(NamedTuple):
    """The settings that all the groups of a call share."""

    dtype: torch.dtype
    format: str | None
    gelu: bool
    grad: bool
    preactivation_dtype: torch.dtype
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def out_dtype(self) -> torch.dtype | str:
        return self.format or self.dtype


class Terms(NamedTuple):
    """One product's tensors."""

    left: Matrix
    right: Matrix
    bias: Tensor | None = None
    c: Tensor | None = None
    out: Tensor | None = None
    preactivation: Tensor | None = None  # Read with `grad`, and otherwise written.


@contextmanager
def as_given(device: torch.device) -> Iterator[None]:
    """Turns off gradients and autocast. Callers are `autograd.Function`s, which have made their own casts."""
    with torch.no_grad():
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                yield
        else:
            yield


def preactivation_dtype(product: Product, dtype: torch.dtype, bias: Tensor | None) -> torch.dtype:
    return dtype if not product.is_quantized else torch.bfloat16 if bias is None else bias.dtype


def addend(bias: Tensor, product: Product) -> Tensor:
    """Returns the bias in a dtype that `matmul` takes."""
    return bias if bias.dtype == product.dtype else bias.float()


def bias_gradient(b: Matrix, dtype: torch.dtype) -> Tensor:
    """Returns the sum of B's rows. No epilogue can make it, since none sees an operand."""
    return (b.dequantize() if isinstance(b, gs.QuantizedTensor) else b).sum(0, dtype=torch.float32).to(dtype)


def multiply(terms: Terms, epilogue: Epilogue) -> tuple[Any, Tensor | None]:
    """Returns the result, and the pre-activation if one is made."""
    left, right, bias, c, out, saved = terms
    # An activation stores straight into `out`, but has one result, and torch.compile takes no closure made inside it.
    if epilogue.gelu and (not epilogue.grad or torch.compiler.is_compiling()):
        (result,), made = _with_gelu([terms], epilogue, False)
        return result, made[0] if made else None
    result = gs.matmul(
        left, right, bias=bias, activation=None if saved is None else lambda z: z * _gelu_derivative(saved),
        alpha=epilogue.alpha, beta=None if c is None else epilogue.beta, c=c, out=out, out_dtype=epilogue.out_dtype,
    )  # fmt: skip
    return result, None


def multiply_groups(groups: Sequence[Terms], epilogue: Epilogue) -> tuple[list[Any], list[Tensor]]:
    """Does what `multiply` does for each group, in one launch."""
    if epilogue.gelu:
        return _with_gelu(groups, epilogue, True)
    left, right, *rest = map(list, zip(*groups, strict=True))
    bias, c, out, _ = (None if column[0] is None else column for column in rest)
    return gs.grouped_matmul(left, right, bias=bias, c=c, out=out, out_dtype=epilogue.out_dtype), []


def _with_gelu(groups: Sequence[Terms], epilogue: Epilogue, grouped: bool) -> tuple[list[Any], list[Tensor]]:
    read = [terms._replace(out=None, preactivation=terms.preactivation if epilogue.grad else None) for terms in groups]
    results, preactivations = fused_gelu(read, epilogue, grouped)
    copies: list[tuple[Tensor, Tensor]] = []
    for made, given in (
        (results, [terms.out for terms in groups]),
        (preactivations, [terms.preactivation for terms in groups]),
    ):
        for index, target in enumerate(given if made else ()):
            if target is not None:
                copies.append((target, made[index]))
                made[index] = target
    if copies:  # A fused function allocates its results.
        internals.copy_each([target for target, _ in copies], [source for _, source in copies])
    return results, preactivations


@gs.fuse
def fused_gelu(groups: Sequence[Terms], epilogue: Epilogue, grouped: bool) -> tuple[list[Any], list[Tensor]]:
    left, right = [terms.left for terms in groups], [terms.right for terms in groups]
    if grouped:
        sums = gs.grouped_matmul(left, right, out_dtype=torch.float32)
    else:
        sums = [gs.matmul(left[0], right[0], alpha=epilogue.alpha, out_dtype=torch.float32)]
    results, preactivations = [], []
    for z, terms in zip(sums, groups, strict=True):
        z = z if terms.c is None else z + epilogue.beta * terms.c.float()
        z = z if terms.bias is None else z + terms.bias.float()
        if terms.preactivation is None:
            preactivations.append(z.to(epilogue.preactivation_dtype))
            z = F.gelu(z, approximate="tanh")
        else:
            z = z * _gelu_derivative(terms.preactivation)
        results.append(gs.quantize(z, epilogue.format) if epilogue.format else z.to(epilogue.dtype))
    return results, preactivations


def _gelu_derivative(preactivation: Tensor) -> Tensor:
    x = preactivation.float().clamp(-_FLAT, _FLAT)
    square = x * x
    gate = torch.sigmoid(x * (_SLOPE + _SLOPE * _CUBIC * square))
    return gate + gate * (1 - gate) * x * (_SLOPE + 3 * _SLOPE * _CUBIC * square)
