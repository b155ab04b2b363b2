"""Drawn functions give the values and gradients of eager float64, or are refused.

Each is a list of steps over a pool of values. `--examples 5000 --hypothesis-seed 1` runs them for long.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torch.utils.flop_counter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gemmsmith as gs


def in_place(h, other, draw):
    result = h * 1
    result += other
    result[:] = result.relu()
    return result


def gate(h, other, draw):
    g, u = h.chunk(2, -1) if draw % 2 else h.unflatten(-1, (-1, 2)).unbind(-1)
    return [g, u, F.relu(g) * u]


def rope(h, other, draw):
    if draw % 2:
        turned = torch.stack([-h[..., 1::2], h[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-h[..., h.shape[-1] // 2 :], h[..., : h.shape[-1] // 2]], -1)
    return h * other + turned * other


EQUATIONS = ["...k,nk->...n", "...mk,...nk->...nm", "mk,mn", "...k,...k->...", "bmk,bnk->mbn", "bmk,bmn->nk"]

# Each takes a value, another that may broadcast to it, and a small integer. These keep small integers exact,
EXACT = {
    "add": lambda h, other, draw: h + other,
    "sub": lambda h, other, draw: other - h,
    "mul": lambda h, other, draw: h * other.clamp(-2, 2),
    "number": lambda h, other, draw: (1 - h) * (draw - 2.0),
    "size": lambda h, other, draw: h + h.shape[draw % h.ndim],
    "relu": lambda h, other, draw: h.relu(),
    "abs": lambda h, other, draw: h.abs(),
    "maximum": lambda h, other, draw: torch.maximum(h, other),
    "where": lambda h, other, draw: torch.where(h > other, h, -other),
    "mask": lambda h, other, draw: h * (h > 0).to(h.dtype),
    "detach": lambda h, other, draw: h.detach() + h,
    "clone": lambda h, other, draw: h.clone(),
    "cast": lambda h, other, draw: h.float().to(h.dtype),
    "in place": in_place,
    "gate": gate,
    "transpose": lambda h, other, draw: h.transpose(-1, draw % h.ndim),
    "contiguous": lambda h, other, draw: h.mT.contiguous(),
    "flatten": lambda h, other, draw: h.flatten(0, -2),
    "unflatten": lambda h, other, draw: h.reshape(*h.shape[:-1], 2, h.shape[-1] // 2),
    "unsqueeze": lambda h, other, draw: h[None] if draw % 2 else h.unsqueeze(-2),
    "columns": lambda h, other, draw: h[..., draw % 3 : h.shape[-1] - draw // 3 : 1 + draw % 2],
    "rows": lambda h, other, draw: h[draw % 2 :],
    "select": lambda h, other, draw: h.select(draw % h.ndim, -1),
    "thirds": lambda h, other, draw: list(h.chunk(3, draw % h.ndim)),
    "expand": lambda h, other, draw: h.expand(2, *h.shape),
    "sum": lambda h, other, draw: h.sum(draw % h.ndim, keepdim=draw > 2),
    "total": lambda h, other, draw: h.sum(),
    "amax": lambda h, other, draw: h.amax(draw % h.ndim),
    "product": lambda h, other, draw: h.clamp(-2, 2) @ other.mT,
    "left product": lambda h, other, draw: other.mT @ h,
    "einsum": lambda h, other, draw: torch.einsum(EQUATIONS[draw], h.clamp(-2, 2), other),
    "cat": lambda h, other, draw: torch.cat([h, other, -h][: 1 + draw % 3], -1 - draw // 3),
    "stack": lambda h, other, draw: torch.stack([h.relu(), other if draw % 2 else h], draw % (h.ndim + 1)),
    "rope": rope,
}
# and these do not.
SMOOTH = {
    "tanh": lambda h, other, draw: h + h.tanh(),
    "silu": lambda h, other, draw: F.silu(h) * other,
    "div": lambda h, other, draw: h / (1 + other * other),
    "mean": lambda h, other, draw: h.mean(draw % h.ndim),
    "norm": lambda h, other, draw: F.rms_norm(h, h.shape[-1:], other if draw % 2 else None, 0.1),
    "normed product": lambda h, other, draw: F.rms_norm(h, h.shape[-1:], None, 0.1) @ other.mT,
}


def programs(table):
    step = st.tuples(st.sampled_from(sorted(table)), st.integers(0, 3), st.integers(0, 30), st.integers(0, 5))
    return st.fixed_dictionaries(
        {
            "rows": st.sampled_from([(5,), (1,), (0,), (16,), (2, 3), (1, 9)]),
            "steps": st.lists(step, min_size=1, max_size=6),
            "outputs": st.lists(st.integers(0, 5), max_size=2),
            "frozen": st.sets(st.integers(0, 5), max_size=3),
            "column_major": st.booleans(),
        }
    )


def function_of(steps, outputs, table):
    """Steps whose shapes do not fit are left out, so the first call, which is eager, settles what the function is."""
    fitting = []

    def function(x, w, v, c, row, scale):
        values, first = [x @ v.T, F.linear(x, w)], not fitting
        for index, (name, back, start, draw) in enumerate(steps):
            h, pool = values[-1 - back % len(values)], [c, row, scale, w.T, x, *values]
            for other in range(start, start + len(pool)) if first else fitting[index]:
                try:
                    result = table[name](h, pool[other % len(pool)], draw)
                except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
                    if not first:
                        raise
                    continue
                values += result if isinstance(result, list) else [result]
                fitting.extend([[other]] * first)
                break
            else:
                fitting.extend([[]] * first)
        return [values[-1 - back % len(values)] for back in (0, *outputs)]

    return function


def derivatives(function, inputs, frozen, order):
    leaves = [tensor.detach().requires_grad_(index not in frozen) for index, tensor in enumerate(inputs)]
    found = results = function(*leaves)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    for remaining in reversed(range(order)):
        weights = [torch.arange(r.numel(), device=r.device).view(r.shape) % 3 - 1 for r in results]
        loss = sum(
            (result * weight * (result if remaining else 1)).sum()
            for result, weight in zip(results, weights, strict=True)
        )
        results = [torch.zeros_like(leaf) for leaf in leaves]
        if loss.requires_grad:
            results = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, materialize_grads=True)
        found = [*found, *results]
    return found


def check(make, table, drawing, tolerance, order, form=lambda function: function):
    outcomes = []

    @settings(drawing, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(programs(table))
    def run(program):
        torch.manual_seed(0)
        rows, function = program["rows"], function_of(program["steps"], program["outputs"], table)
        inputs = [make(*shape) for shape in ((*rows, 8), (16, 8), (16, 8), (*rows, 16), (16,), ())]
        inputs[1] = inputs[1].T.contiguous().T if program["column_major"] else inputs[1]
        expected = derivatives(function, [tensor.double() for tensor in inputs], program["frozen"], order)
        try:
            found = derivatives(form(gs.fuse(function)), inputs, program["frozen"], order)
        except ValueError as error:
            assert "cannot fuse" in str(error)
            return outcomes.append(False)
        outcomes.append(True)
        for index, (result, wanted) in enumerate(zip(found, expected, strict=True)):
            assert torch.equal(result.isnan(), wanted.isnan())  # The mean of nothing is NaN.
            result, wanted = result.nan_to_num(), wanted.nan_to_num()
            assert (result.double() - wanted).norm() <= tolerance * (1 + wanted.norm()), f"result or gradient {index}"
        for pair in itertools.combinations(range(1 + len(program["outputs"])), 2):
            shares = [len({group[at].untyped_storage().data_ptr() for at in pair}) == 1 for group in (found, expected)]
            assert shares[1] or not shares[0] or not all(found[at].numel() for at in pair)

    run()
    assert sum(outcomes) > len(outcomes) / 2, "most drawn functions must fuse"


@pytest.fixture
def examples(pytestconfig):
    count, seed = map(pytestconfig.getoption, ("--examples", "--hypothesis-seed"))
    return lambda usual: settings(max_examples=count or usual, derandomize=seed is None)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_drawn_functions_to_second_order(examples):
    check(doubles, EXACT | SMOOTH, examples(300), 1e-5, 2)


def test_drawn_functions_through_the_operator(examples):
    def observed(function):
        def call(*inputs):
            with torch.utils.flop_counter.FlopCounterMode(display=False):
                return function(*inputs)

        return call

    check(doubles, EXACT | SMOOTH, examples(100), 1e-5, 1, observed)


def test_drawn_functions_on_the_kernels(kernels, examples):
    def make(*shape):
        return torch.randint(-1, 2, shape, device=kernels.device).half()

    check(make, EXACT, examples(6 if kernels.is_emulated else 12), 2**-8, 1)
