"""Runs one product, or a list of them, with what follows it. Arguments are checked matrices, below autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.api.dense import OUT, other_terms
from gemmsmith.compat.transformer_engine.gelu import gelu_products
from gemmsmith.compat.transformer_engine.operands import Matrix, Product
from gemmsmith.distributed.checks import operand_dtype
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.signature import is_direct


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


def preactivation_dtype(product: Product, dtype: torch.dtype, bias: Tensor | None) -> torch.dtype:
    return dtype if not product.is_quantized else torch.bfloat16 if bias is None else bias.dtype


def addend(bias: Tensor, product: Product, epilogue: Epilogue) -> Tensor:
    """Returns the bias in a dtype that `matmul` takes."""
    is_taken = epilogue.gelu or bias.dtype in (epilogue.out_dtype, operand_dtype(product.left, product.right))
    return bias if is_taken else bias.float()


def multiply(terms: Terms, epilogue: Epilogue) -> tuple[Any, Tensor | None]:
    """Returns the result, and the pre-activation if one is made."""
    if epilogue.gelu:
        (result,), made = _with_gelu([terms], epilogue, False)
        return result, made[0] if made else None
    left, right, bias, c, out, _ = terms
    beta = None if c is None else epilogue.beta
    return gs.matmul(
        left, right, bias=bias, alpha=epilogue.alpha, beta=beta, c=c, out=out, out_dtype=epilogue.out_dtype
    ), None


def multiply_groups(groups: Sequence[Terms], epilogue: Epilogue) -> tuple[list[Any], list[Tensor]]:
    """Does what `multiply` does for each group, in one launch."""
    if epilogue.gelu:
        return _with_gelu(groups, epilogue, True)
    left, right, bias, c, out, _ = _columns(groups)
    beta = None if c is None else epilogue.beta
    return gs.grouped_matmul(
        left, right, bias=bias, alpha=epilogue.alpha, beta=beta, c=c, out=out, out_dtype=epilogue.out_dtype
    ), []


def _columns(groups: Sequence[Terms]) -> list[Any]:
    return [None if column[0] is None else list(column) for column in zip(*groups, strict=True)]


def _with_gelu(groups: Sequence[Terms], epilogue: Epilogue, listed: bool) -> tuple[list[Any], list[Tensor]]:
    left, right, bias, c, out, given = _columns(groups)
    read, saved = (given, None) if epilogue.grad else (None, given)
    if c is not None and out is not None:
        c = [OUT if term is result else term for term, result in zip(c, out, strict=True)]

    def fresh(dtype: torch.dtype) -> list[Tensor]:
        return [torch.empty((a.shape[0], b.shape[1]), dtype=dtype, device=a.device) for a, b, *_ in groups]

    # An operator writes all its results or returns all, and a format's can only be returned.
    if epilogue.format:
        saved = None if torch.compiler.is_compiling() or not is_direct() else saved
    elif out is not None or saved is not None:
        out = fresh(epilogue.dtype) if out is None else out
        saved = fresh(epilogue.preactivation_dtype) if saved is None and not epilogue.grad else saved
    alpha, beta, *_ = other_terms(None, epilogue.alpha, None if c is None else epilogue.beta, c, None)
    dtypes = epilogue.out_dtype, epilogue.preactivation_dtype
    made = call(gelu_products, (left, right, bias, c, out, saved, read, alpha, beta, *dtypes, listed))
    results, preactivations = made[: len(groups)] if out is None else out, made[len(groups) :]
    if given is not None and saved is None and preactivations:
        internals.copy_each(given, preactivations)
    return results, (given or saved or preactivations) if preactivations else []
