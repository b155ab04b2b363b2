"""Each operation has PyTorch's own values and gradients, alone and in random expressions."""

import random

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.support import relative_error

UNARY = {
    "neg": torch.neg, "abs": torch.abs, "exp": torch.exp, "log": torch.log, "sqrt": torch.sqrt, "rsqrt": torch.rsqrt,
    "tanh": torch.tanh, "erf": torch.erf, "sigmoid": torch.sigmoid, "softplus": lambda x: F.softplus(x, 2, 10),
    "relu": F.relu, "leaky_relu": lambda x: F.leaky_relu(x, 0.2), "gelu": F.gelu, "silu": F.silu, "relu6": F.relu6,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "clamp": lambda x: x.clamp(-1, 2), "square": torch.square,
    "cube": lambda x: x**3, "power": lambda x: x**1.5, "base": lambda x: 2**x, "reciprocal": lambda x: 3 / x,
    "rsub": lambda x: 1 - x,
}  # fmt: skip
BINARY = {
    "add": lambda a, b: torch.add(a, b, alpha=2), "sub": torch.sub, "mul": torch.mul, "div": torch.div,
    "pow": torch.pow, "maximum": torch.maximum, "minimum": torch.min, "clamp": lambda a, b: a.clamp(min=b),
    **{name: lambda a, b, name=name: torch.where(getattr(torch, name)(a, b), a, 2 * b)
       for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}  # fmt: skip
SPECIAL = [
    torch.nan,
    torch.inf,
    -torch.inf,
    0.0,
    -0.0,
    1,
    -1,
    2,
    -2,
    3,
    0.5,
    -0.5,
    1e-3,
    7.25,
    -7.25,
    30,
    -30,
    1e30,
    -1e30,
    1.001,
]
SPECIAL += [0.3, -0.3, 2.6, -2.6]


def groups(table):
    names = list(table)
    return [names[first : first + 4] for first in range(0, len(names), 4)]


@pytest.mark.parametrize(
    ("table", "names"),
    [(t, names) for t in (UNARY, BINARY) for names in groups(t)],
    ids=lambda v: "-".join(v) if isinstance(v, list) else "",
)
def test_values_nan_and_infinity(backend, table, names):
    values = torch.tensor(SPECIAL, device=backend.device)
    given = [tensor.contiguous() for tensor in torch.broadcast_tensors(values[:, None], values)][
        : 1 + (table is BINARY)
    ]
    x = backend.integers(len(SPECIAL), 8) * 0

    def function(x, first, *rest):
        z = first - x @ x.T  # Subtracting zero changes nothing, not even the sign of a zero.
        return [table[name](z, *rest) for name in names]

    for name, result in zip(names, gs.fuse(function)(x, *given), strict=True):
        expected = table[name](*(tensor.cpu().double() for tensor in given)).float()
        rtol = 2e-5 if name in ("pow", "power", "base") else 4e-6  # An error in the exponent grows with it.
        torch.testing.assert_close(
            result.cpu(), expected, rtol=rtol, atol=3e-7, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize(
    ("table", "name"),
    [(table, name) for table in (UNARY, BINARY) for name in table],
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_gradients_with_ties_and_zeros(table, name):
    values = torch.tensor([0, 1, -1, 2, -2, 0.3, -0.7, 6], dtype=torch.float64)
    inputs = [tensor.clone().requires_grad_() for tensor in torch.broadcast_tensors(values[:, None], values)][
        : 1 + (table is BINARY)
    ]

    def function(first, *rest):
        return table[name](first @ identity, *rest)

    identity = torch.eye(8, dtype=torch.float64)
    found, expected = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (gs.fuse(function), function))
    torch.testing.assert_close(found, expected, equal_nan=True)


def random_function(seed):
    draw = random.Random(seed)
    smooth = [
        UNARY[name]
        for name in ("neg", "tanh", "erf", "sigmoid", "softplus", "gelu", "gelu_tanh", "silu", "square", "rsub")
    ]
    joins = [BINARY[name] for name in ("add", "sub", "mul")] + [lambda a, b: a / (1 + b * b)]
    steps = [
        (draw.choice(joins), draw.choice(smooth), draw.randrange(5 + index)) for index in range(draw.randint(2, 5))
    ]

    def function(x, w, v, c, row, column):
        values = [c, row, column, x @ v.T / 6, x @ w.T / 6]
        for join, unary, other in steps:
            values.append(join(unary(values[-1]), values[other]))
        return values[-1], values[-2]

    return function


@pytest.mark.parametrize("seed", range(6))
def test_random_expressions(backend, seed):
    function = random_function(seed)
    inputs = [
        backend.normal(*shape, dtype=torch.float16).requires_grad_()
        for shape in ((40, 32), (24, 32), (24, 32), (40, 24), (24,), (40, 1))
    ]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    results, expected = gs.fuse(function)(*inputs), function(*wide)
    assert all(relative_error(*pair) < 2**-11 for pair in zip(results, expected, strict=True))
    grads = [backend.normal(40, 24, dtype=torch.float16) for _ in results]
    torch.autograd.backward(results, grads), torch.autograd.backward(expected, [grad.double() for grad in grads])
    for tensor, twin in zip(inputs, wide, strict=True):
        assert tensor.grad is twin.grad is None or relative_error(tensor.grad, twin.grad) < 2**-8
