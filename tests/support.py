"""Inputs whose products are exact, outputs that show any stray write, and float64 to compare with."""

import contextlib
import itertools
import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs

LAYOUTS = ("TN", "TT", "NN", "NT")  # T is row-major, for a and then b.
ACTIVATIONS = {
    None: lambda z: z,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}
GUARD = 64


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def is_emulated(self):
        return self.name in ("simulated", "interpreted")

    def integers(self, *shape, dtype=torch.bfloat16):
        """Small enough that fp32 sums of their products are exact in any order."""
        return torch.randint(-3, 4, shape, device=self.device).to(dtype)

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype)

    def operands(self, m, n, k, layout="TN", dtype=torch.bfloat16, batch=(), multiple=8, offset=0):
        a, b = self.integers(*batch, m, k, dtype=dtype), self.integers(*batch, k, n, dtype=dtype)
        return tuple(
            self.poisoned(values.shape, dtype, letter == "T", multiple, offset).copy_(values)
            for values, letter in zip((a, b), layout, strict=True)
        )

    def poisoned(self, shape, dtype=torch.float32, row_major=True, multiple=8, offset=0):
        """NaN, inside more NaN. Lines are padded to `multiple` elements, and start `offset` past alignment."""
        *batch, rows, columns = shape
        lines, length = (rows, columns) if row_major else (columns, rows)
        padded = (*batch, lines + 1, (length // multiple + 1) * multiple)
        memory = torch.full((math.prod(padded) + 2 * GUARD,), math.nan, dtype=dtype, device=self.device)
        inner = memory[GUARD + offset :][: math.prod(padded)].view(padded)[..., :lines, :length]
        return inner if row_major else inner.mT


@contextlib.contextmanager
def fp32_precision(name):
    """Sets PyTorch's for a while, which `monkeypatch` cannot undo."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = before


def no_launch(*values):
    """A case that is empty, or that only the reference can run."""
    return pytest.param(*values, marks=pytest.mark.no_launch)


def assert_guards_intact(out):
    """For a tensor from `poisoned`, once it holds no NaN."""
    memory = torch.empty(0, dtype=out.dtype, device=out.device).set_(out.untyped_storage())
    assert int((~memory.isnan()).sum()) == out.numel(), "something was written outside the output"


def exact(a, b, *, bias=None, c=None, alpha=1, beta=1, activation=None):
    z = alpha * (a.double() @ b.double())
    z = z if c is None else z + beta * c.double()
    return ACTIVATIONS[activation](z if bias is None else z + bias.double())


def assert_same(result, expected):
    """`result` is the float64 `expected`, rounded once."""
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True)


def assert_exact_product(
    backend, a, b, *, schedule=None, dtype=torch.float32, row_major=True, multiple=8, offset=0, **terms
):
    expected = exact(a, b, **terms)
    out = backend.poisoned(expected.shape, dtype, row_major, multiple, offset)
    assert gs.matmul(a, b, out=out, schedule=schedule, **terms) is out
    assert_same(out, expected)
    assert_guards_intact(out)


def relative_error(result, expected):
    expected = expected.detach()
    return float((result.detach().double() - expected).norm() / expected.norm())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def h100_plan(m, n, k, **options):
    return gs.explain(gs.matmul, meta(m, k), meta(n, k).T, gpu="h100", **options).plans[0]


def needs_nvrtc():
    """The compiler module, or a skip of the calling test module."""
    compiler = pytest.importorskip("gemmsmith.backends.hopper.compiler")
    try:
        compiler.version()
    except RuntimeError as error:
        pytest.skip(str(error), allow_module_level=True)
    return compiler


def ends(backend, *counts, dtype=torch.int32):
    return torch.tensor(counts, device=backend.device).cumsum(0).to(dtype)


def exact_groups(a, b, offsets, *, bias=None, c=None, alpha=1, beta=1, activation=None):
    """Either ragged form, in float64 and differentiable."""
    cuts = [slice(*pair) for pair in itertools.pairwise([0, *offsets.tolist()])]
    a, b, width = a.double(), b.double(), b.shape[-1]
    bias = (a.new_zeros(()) if bias is None else bias.double()).expand(len(cuts), width)
    if b.ndim == 2:
        z = torch.stack([alpha * a[:, cut] @ b[cut] + own for cut, own in zip(cuts, bias, strict=True)])
    else:
        parts = [alpha * a[cut] @ weight + own for cut, weight, own in zip(cuts, b, bias, strict=True)]
        z = torch.cat([*parts, a.new_zeros(len(a) - cuts[-1].stop, width)])
    return ACTIVATIONS[activation](z if c is None else z + beta * c.double())


def assert_exact_groups(backend, a, b, offsets, *, schedule=None, dtype=torch.float32, row_major=True, **terms):
    expected = exact_groups(a, b, offsets, **terms)
    out = backend.poisoned(expected.shape, dtype, row_major)
    assert gs.grouped_matmul(a, b, offsets=offsets, out=out, schedule=schedule, **terms) is out
    assert_same(out, expected)
    assert_guards_intact(out)


def assert_close_with_gradients(ours, reference, inputs, tolerance):
    """Of two functions of `inputs`, the second in float64. Each returns a tensor or several."""
    pairs = []
    for function, dtype in ((ours, None), (reference, torch.float64)):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        results = function(*leaves)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        weights = [torch.arange(r.numel(), device=r.device).view(r.shape) % 5 - 2 for r in results]
        pairs.append(
            [
                *results,
                *torch.autograd.grad(results, leaves, [w.to(r.dtype) for w, r in zip(weights, results, strict=True)]),
            ]
        )
    for index, (result, expected) in enumerate(zip(*pairs, strict=True)):
        assert result.shape == expected.shape
        assert (result.detach().double() - expected).norm() <= tolerance * expected.norm(), (
            f"result or gradient {index}"
        )
