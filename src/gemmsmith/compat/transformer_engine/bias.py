"""The bias gradient, which is the sum of B's rows.

No epilogue sees an operand. But "NT" sums over those rows, so there B times ones is one more member of the launch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.compat.transformer_engine import quantized
from gemmsmith.compat.transformer_engine.epilogue import Epilogue, Terms, multiply, multiply_groups
from gemmsmith.compat.transformer_engine.operands import Matrix, Product

_VECTOR = 8  # Of 16-bit values. Fewer rows of ones are not aligned for TMA.


def can_share_launch(products: Sequence[Product], epilogue: Epilogue) -> bool:
    """Returns whether the sums can join the launch, whose one epilogue must then leave them as they are."""
    is_bare = not (epilogue.gelu or epilogue.format) and epilogue.alpha == 1
    return is_bare and all(product.layout == "NT" and not product.is_quantized for product in products)


def multiply_and_sum(product: Product, terms: Terms, epilogue: Epilogue) -> tuple[Any, Tensor | None, Tensor]:
    """Returns what `multiply` does, and then the bias gradient."""
    if can_share_launch([product], epilogue) and _suits_a_list(product.b) and _suits_a_list(product.right):
        (result,), (sums,) = multiply_groups_and_sum([terms], epilogue)
        return result, None, sums
    sums = bias_gradient(product.b, epilogue.dtype)
    return *multiply(terms, epilogue), sums


def _suits_a_list(rows: Tensor) -> bool:
    """Returns whether TMA loads these 16-bit rows. Threads would be slower than a separate sum, and TF32 rounds."""
    return rows.dtype.itemsize == 2 and rows.stride(1) == 1 and rows.stride(0) % _VECTOR == 0


def multiply_groups_and_sum(groups: Sequence[Terms], epilogue: Epilogue) -> tuple[list[Any], list[Tensor]]:
    """Returns the results and the bias gradients, from one launch."""
    rows = [terms.left.T for terms in groups]
    ones = rows[0].new_ones(max(b.shape[0] for b in rows), _VECTOR)
    summing = [Terms(ones[: b.shape[0]].T, b) for b in rows]
    if groups[0].out is not None:
        accumulates, widths = groups[0].c is not None, [b.shape[1] for b in rows]
        memory = (ones.new_zeros if accumulates else ones.new_empty)((_VECTOR, sum(widths)), dtype=epilogue.dtype)
        summing = [
            terms._replace(c=total if accumulates else None, out=total)
            for terms, total in zip(summing, memory.split(widths, 1), strict=True)
        ]
    results, _ = multiply_groups([*groups, *summing], epilogue)
    return results[: len(groups)], [total[0] for total in results[len(groups) :]]


def bias_gradient(b: Matrix, dtype: torch.dtype) -> Tensor:
    """Sums the rows in a launch of its own: on the codes, where their blocks run down the columns."""
    if isinstance(b, gs.QuantizedTensor):
        if b.format == "fp8" or (b._form.transposed and b.format in quantized.FORMATS):
            ones = torch.ones((1, b.shape[0]), dtype=torch.bfloat16, device=b.device)
            return gs.matmul(ones, b, out_dtype=dtype)[0]  # type: ignore[no-any-return]
        b = b.dequantize()
    return b.sum(0, dtype=torch.float32).to(dtype)
