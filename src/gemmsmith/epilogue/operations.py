"""The operations of an epilogue. One row gives an operation all its forms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Operation:
    evaluate: Callable[..., Tensor]
    cuda: str  # A format string over fp32 arguments. Its functions are in kernel/epilogue/functions.cuh.
    instructions: int  # Roughly, for the planner.


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))  # On a CPU, F.gelu of infinity may be NaN.


OPERATIONS = {
    "add": Operation(torch.add, "{} + {}", 1),
    "mul": Operation(torch.mul, "{} * {}", 1),
    "relu": Operation(torch.relu, "relu({})", 1),
    "gelu": Operation(_gelu, "gelu({})", 14),
    "gelu_tanh": Operation(partial(F.gelu, approximate="tanh"), "gelu_tanh({})", 12),
    "silu": Operation(F.silu, "silu({})", 10),
}

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
