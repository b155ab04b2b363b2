"""A product that overlaps with a transfer: `ub` and `ub_type`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine.epilogue import Epilogue, Terms, multiply
from gemmsmith.compat.transformer_engine.operands import Matrix, Product
from gemmsmith.distributed import CommOverlapType, Communicator
from gemmsmith.frontend.quantized import is_plain


class RefusedGeneralGemmArguments:
    """A stand-in for a tensor. The other ranks' errors show its name."""


@contextmanager
def telling_other_ranks(ub: Any) -> Iterator[None]:
    """Makes the other ranks raise too if the block does, since they are waiting to compare arguments."""
    try:
        yield
    except (TypeError, ValueError):
        if isinstance(ub, Communicator):
            with suppress(TypeError, ValueError):
                ub.all_gather(RefusedGeneralGemmArguments())  # type: ignore[arg-type]
        raise


def checked_shape(product: Product, layout: str, ub: Any, kind: Any, out: Any, extra_output: Any) -> tuple[int, ...]:
    """Checks the arguments for an overlap, and returns the shape of this rank's result."""
    if ub is None:
        if kind is not None or extra_output is not None:
            raise ValueError(f"{'extra_output' if kind is None else 'ub_type'} needs ub, a gs.distributed.Communicator")
        return product.shape
    if not isinstance(ub, Communicator):
        raise TypeError(f"ub must be a gs.distributed.Communicator, not {type(ub).__name__}")
    if not isinstance(kind, CommOverlapType):
        raise TypeError(f"with ub, ub_type must be CommOverlapType.AG or CommOverlapType.RS, not {kind!r}")
    if len(product.shape) < 2:
        raise ValueError("with ub, B must have two dimensions or more")
    rows, *rest = product.shape
    if kind is CommOverlapType.AG:
        if layout == "NT":
            raise ValueError("ub_type=AG gathers the rows of B, which layout='NT' sums over; use ub.all_gather(B)")
        if extra_output is not None and not is_plain(product.b):
            raise ValueError("extra_output cannot take a quantised B; use ub.all_gather(B)")
        return rows * ub.size, *rest
    if extra_output is None or out is not None:
        raise ValueError("ub_type=RS writes this rank's rows to extra_output; give that, and no out")
    if rows % ub.size:
        raise ValueError(
            f"B gives a result of shape {product.shape}, and the {ub.size} ranks must divide its first size"
        )
    return rows // ub.size, *rest


def multiply_overlapped(
    ub: Communicator, kind: CommOverlapType, terms: Terms, epilogue: Epilogue, keep: bool
) -> tuple[Any, Tensor | None, Matrix | None]:
    """Returns what `multiply` does, and then the gathered operand if it is to be kept."""
    is_whole = not epilogue.gelu and terms.c is None  # The communicator's epilogue is enough.
    options: dict[str, Any] = {"alpha": epilogue.alpha, "out_dtype": torch.float32}
    if is_whole:
        options |= {"bias": terms.bias, "out_dtype": epilogue.out_dtype}
    gathered = None
    if kind is CommOverlapType.RS:
        sums = ub.matmul_reduce_scatter(terms.left, terms.right, **options)
    elif keep:
        sums, gathered = ub.all_gather_matmul(terms.left, terms.right, return_gathered=True, **options)
    else:
        sums = ub.all_gather_matmul(terms.left, terms.right, **options)
    if is_whole:
        return sums if terms.out is None else terms.out.copy_(sums), None, gathered
    if terms.c is not None:
        sums.add_(terms.c, alpha=epilogue.beta)
    # A product with no K is one pass of the epilogue over the sums.
    dtype = next((operand.dtype for operand in terms[:2] if is_plain(operand)), torch.bfloat16)
    left, right = (sums.new_empty(shape, dtype=dtype) for shape in ((len(sums), 0), (0, sums.shape[1])))
    return *multiply(terms._replace(left=left, right=right, c=sums), epilogue._replace(alpha=1.0, beta=1.0)), gathered
