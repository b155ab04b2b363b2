"""How PyTorch's spellings of a product reach ours when an operand is a `QuantizedTensor`."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

PRODUCTS: dict[Any, Callable[..., Any]] = {}  # `ops` fills it in.

_order_is_kept = False


def keep_order_when_compiled() -> bool:
    """Dynamo turns `quantised @ tensor` into `tensor.matmul(quantised)`, as its table lacks the reversed product."""
    global _order_is_kept
    if not _order_is_kept:
        from torch._dynamo.variables import builtin  # The first quantised product would load it anyway.

        getattr(builtin, "BUILTIN_TO_TENSOR_RFN_MAP", {}).setdefault(operator.matmul, Tensor.__rmatmul__)
        _order_is_kept = True
    return True


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
keep_order_when_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]
