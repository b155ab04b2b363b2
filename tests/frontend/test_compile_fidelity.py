"""`gs.compile` does what the model does, also where a model only looks like a pattern that fuses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gemmsmith as gs
from gemmsmith.frontend.inductor import permutations
from tests.compiling import compiled_for, join_on_the_reference
from tests.frontend.test_compile_properties import outcome, paired, turned
from tests.support import assert_same, meta, relative_error

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("error:gemmsmith leaves a graph")]

SHAPES = {
    "x": (2, 4, 64), "w": (64, 64), "v": (64, 64), "bias": (64,), "gain": (32,),
    "cos": (4, 32), "sin": (4, 32), "wide": (2, 2, 4, 32), "cache": (2, 2, 9, 32), "other": (2, 2, 9, 32),
}  # fmt: skip
SAVING_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


@pytest.fixture(autouse=True)
def _joined(monkeypatch):
    join_on_the_reference(monkeypatch)


def heads(x, w):
    return (x @ w).unflatten(-1, (2, 32)).transpose(1, 2)


def rope(h, cos, sin):
    return h * cos + turned(h) * sin


def root(h, dimension=-1, power=2):
    return torch.rsqrt(h.pow(power).mean(dimension, keepdim=True) + 0.1)


def halves(h, first, second):
    a, b = h.chunk(2, -1)
    return torch.cat([first(a, b), second(a, b)], -1)


def stored(cache, at, new):
    cache[:, :, at] = new
    return cache


def without_gradient(x, w, v):
    with torch.no_grad():
        frozen = (x @ w).tanh()
    return frozen * (x @ v)


def checkpointed_selectively(x, w, v):
    def block(x):
        return ((h := x + x @ w) * root(h)) @ v

    return checkpoint(block, x, use_reentrant=False, context_fn=SAVING_PRODUCTS)


NORMS = {
    "plain": lambda h, gain: h * root(h) * gain,
    "over another axis": lambda h, gain: h * root(h, 1) * gain,
    "over two axes": lambda h, gain: h * root(h, (-2, -1)) * gain,
    "of fourth powers": lambda h, gain: h * root(h, power=4) * gain,
    "of a sum": lambda h, gain: h * torch.rsqrt((h * h).sum(-1, keepdim=True) + 0.1),
    "of a part": lambda h, gain: h * root(h[..., :16]) * gain,
    "of another value": lambda h, gain: h * root(h + 1) * gain,
    "gain inside": lambda h, gain: h * root(h * gain),
    "gain first": lambda h, gain: h * gain * root(h),
    "one plus gain": lambda h, gain: h * root(h) * (1 + gain),
    "two gains": lambda h, gain: h * root(h) * gain * gain,
    "one number as gain": lambda h, gain: h * root(h) * gain[:1],
    "over the gain": lambda h, gain: h * root(h) / (1 + gain * gain),
    "divided": lambda h, gain: h / root(h) * gain,
    "twice": lambda h, gain: h * (factor := root(h)) * factor,
    "epsilon outside": lambda h, gain: h / ((h * h).mean(-1, keepdim=True).sqrt() + 0.5),
    "with a bias": lambda h, gain: h * root(h) + gain,
    "of one column": lambda h, gain: root(first := h[..., :1]) * gain * first,
    "gain of more dimensions": lambda h, gain: (h[0] * root(h[0])) * gain.view(1, 1, 1, -1),
}

CASES = {
    "tables for each head": lambda x, w, wide: rope(heads(x, w), wide, wide.flip(0)),
    "tables of unlike shapes": lambda x, w, cos, gain: rope(heads(x, w), cos, gain),
    "tables of one column": lambda x, w, cos, sin: rope(heads(x, w), cos[:, :1], sin[:, :1]),
    "fp32 tables": lambda x, w, cos, sin: rope(heads(x, w), cos.float(), sin.float()).to(x.dtype),
    "one fp32 table": lambda x, w, cos, sin: rope(heads(x, w), cos.float(), sin).to(x.dtype),
    "tables from a product": lambda x, w, v: rope(heads(x, w), table := heads(x, v), table),
    "heads as a table": lambda x, w, sin: rope(h := heads(x, w), h, sin),
    "halves with their own tables": lambda x, w, cos, sin: halves(
        heads(x, w), lambda a, b: a * cos[:, :16] - b * sin[:, :16], lambda a, b: b * cos[:, 16:] + a * sin[:, :16]
    ),
    "halves with one sign": lambda x, w, cos, sin: halves(
        heads(x, w), lambda a, b: a * cos[:, :16] + b * sin[:, :16], lambda a, b: b * cos[:, :16] + a * sin[:, :16]
    ),
    "halves with swapped tables": lambda x, w, cos, sin: halves(
        heads(x, w), lambda a, b: a * cos[:, :16] - b * sin[:, :16], lambda a, b: b * sin[:, :16] + a * cos[:, :16]
    ),
    "two sources": lambda x, w, v, cos, sin: heads(x, w) * cos + turned(heads(x, v)) * sin,
    "turned after the table": lambda x, w, cos, sin: (h := heads(x, w)) * cos + turned(h * sin),
    "pairs": lambda x, w, cos, sin: (h := heads(x, w)) * cos - paired(h) * sin,
    "rotated twice": lambda x, w, cos, sin: rope(rope(heads(x, w), cos, sin), sin, cos),
    "used before and after": lambda x, w, cos, sin: (h := heads(x, w), r := rope(h, cos, sin), r @ h.mT, turned(h)),
    "heads that are rows": lambda x, w, cos, sin: rope((x @ w).view(2, 2, 4, 32), cos, sin),
    "heads that are strided": lambda x, w, cos, sin: rope((x @ w).view(2, 4, 32, 2).permute(0, 3, 1, 2), cos, sin),
    "one head repeated": lambda x, w, cos, sin: rope(heads(x, w)[:, :1].expand(2, 2, 4, 32), cos, sin),
    "store": lambda x, w, cache, at: stored(cache, at, heads(x, w)) * 2,
    "store from the end": lambda x, w, cache, at: stored(cache, -1 - at, heads(x, w)) * 2,
    "store of rotated heads from the end": lambda x, w, cos, sin, cache, at: stored(
        cache, at - 9, rope(heads(x, w), cos, sin)
    ),
    "store for every sequence": lambda x, w, cache, at: stored(cache, at, heads(x[:1], w)) * 2,
    "store for every position": lambda x, w, cache, at: stored(cache, at, heads(x[:, :1], w)) * 2,
    "store with tokens first": lambda x, w, cache, at: stored(cache, at, (x @ w).view(4, 2, 2, 32).permute(1, 2, 0, 3)),
    "store of rows as heads": lambda x, w, cache, at: stored(cache, at, (x @ w).view(2, 2, 4, 32)),
    "store of strided heads": lambda x, w, cache, at: stored(cache, at, (x @ w).view(2, 4, 32, 2).permute(0, 3, 1, 2)),
    "store at strided positions": lambda x, w, cache, at: stored(cache, at[::2], heads(x[:, :2], w)),
    "store at positions from the product": lambda x, w, cache, at: stored(
        cache, at[(h := heads(x, w))[0, 0, :, 0].argsort()], h
    ),
    "read before the store": lambda x, w, cache, at: (cache.sum(2), stored(cache, at, heads(x, w)).sum(2)),
    "multiplied before the store": lambda x, w, cache, at: (
        (h := heads(x, w)).detach() @ cache.mT,
        stored(cache, at, h) @ h.mT,
    ),
    "stored twice": lambda x, w, v, cache, at: stored(stored(cache, at, heads(x, w)), at.flip(0), heads(x, v)),
    "stored in two caches": lambda x, w, cache, other, at: (
        stored(cache, at, h := heads(x, w)),
        stored(other, at, h),
        h,
    ),
    "stored in a copy": lambda x, w, cache, at: cache.index_copy(2, at, heads(x, w)),
    "added into a cache": lambda x, w, cache, at: cache.index_add_(2, at, heads(x, w)),
    "weight changed between products": lambda x, w: (x @ w, w.detach().mul_(2).sum() + x @ w)[1],
    "operand changed after scaling": lambda x, w, cache: ((cache * 2) @ w[:32], cache.add_(1))[0],
    "sine changed after use": lambda x, w, gain, cos, cache: (
        rope((h := heads(x, w)) * root(h) * gain, cos, -cache[0, 1, :4]),
        cache.zero_(),
    )[0],
    "no gradient inside": without_gradient,
    "selective checkpoint": checkpointed_selectively,
    "branches": lambda x, w, v: torch.cond(x.sum() > 0, lambda: (x @ w).tanh(), lambda: (x @ v).tanh()),
    "rows that depend on data": lambda x, w, v, bias: ((h := x[x[..., 0] > 0] @ w + bias) * root(h)) @ v,
    "no rows, by the data": lambda x, w, v, bias: ((h := x[x[..., 0] > 99] @ w + bias) * root(h)) @ v,
    "a number from the data": lambda x, w, at: (x @ w * at[1].item()).tanh(),
    "strides": lambda x, w: (x @ w).detach().mT.tanh().as_strided((8, 8), (3, 5), 2),
    "bits": lambda x, w: (x.sign() @ w.sign()).bfloat16().view(torch.int16).float(),
    "powers": lambda x, w: 2 ** (h := x @ w) + h**4 + h.abs() ** h.sigmoid().detach() + h**0,
    "a divided mask": lambda x, w: ((h := x.sign() @ w.sign()) > 0) / 2 + torch.div(h, 2, rounding_mode="floor"),
}


def arguments_of(function, dtype, trains):
    """The caches need no gradients, and so may be changed."""
    torch.manual_seed(0)
    tensors = {name: (torch.randn(shape) / (8 if name in "wv" else 1)).bfloat16() for name, shape in SHAPES.items()}
    tensors = {name: one.to(dtype).requires_grad_(trains and one.shape[2:3] != (9,)) for name, one in tensors.items()}
    tensors["at"] = torch.tensor([7, 0, 3, 4])
    return [tensors[name] for name in function.__code__.co_varnames[: function.__code__.co_argcount]]


def assert_as_eager(backend, function, trains, codegen=False):
    def listed(*arguments):
        return list(result) if isinstance(result := function(*arguments), tuple) else [result]

    exact, _ = outcome(listed, arguments_of(function, torch.float64, trains))
    compiled = compiled_for(backend, listed, codegen, fullgraph=True)
    found, _ = outcome(compiled, arguments_of(function, torch.bfloat16, trains))
    for index, (ours, wanted) in enumerate(zip(found, exact, strict=True)):
        error, norm = float((ours - wanted).double().norm()), float(wanted.double().norm())
        assert ours.shape == wanted.shape and error <= 0.02 * norm, index


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_what_resembles_a_norm(reference, name, trains):
    def function(x, w, v, bias, gain, cos, sin):
        return NORMS[name](x @ w, bias) @ v, rope(NORMS[name](heads(x, v), gain), cos, sin)

    assert_as_eager(reference, function, trains)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_what_resembles_a_rotation_or_a_store(reference, name, trains):
    assert_as_eager(reference, CASES[name], trains)


@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_and_sizes_may_change_between_calls(reference, dynamic):
    def function(x, w, factor, count):
        h = torch.addmm(x, x * factor, w, alpha=factor, beta=count) * factor + count
        return (h[:, count:] * x.shape[0]).clamp_min(factor), h.float().sum(0) * count, (x @ w).float().mean(0)

    compiled = compiled_for(reference, function, dynamic=dynamic)
    for rows, factor, count in [(4, 2.0, 2), (4, -1.0, 2), (8, 0.5, 3), (2, 0.0, 0), (1, 1.0, 1), (8, -2.0, 4)]:
        x, w = reference.integers(rows, 8).sign(), reference.integers(8, 8).sign()
        exact = function(x.double(), w.double(), factor, count)
        for result, wanted in zip(compiled(x, w, factor, count), exact, strict=True):
            assert_same(result, wanted)


def test_an_epsilon_may_change_between_calls(reference):
    def function(x, w, cos, epsilon):
        h = heads(x, w)
        return rope(h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + epsilon), cos, cos)

    compiled, tensors = (
        compiled_for(reference, function),
        [reference.normal(*SHAPES[name]) for name in ("x", "w", "cos")],
    )
    for epsilon in (1e-5, 100.0, 1000.0):
        assert relative_error(compiled(*tensors, epsilon), function(*(one.double() for one in tensors), epsilon)) < 0.01


ALIASES = {
    "one cache twice": lambda memory: (memory, memory),
    "overlapping caches": lambda memory: (memory[:, :, :8], memory[:, :, 1:]),
    "caches side by side": lambda memory: (memory[:, :, :8], memory[:, :, 8:]),
    "caches in turns": lambda memory: (memory[:, :, ::2], memory[:, :, 1::2]),
}


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.every_case)])
@pytest.mark.parametrize("name", ALIASES)
def test_inputs_may_share_memory(reference, name, codegen):
    def function(x, w, v, keys, values, at):
        stored(keys, at, heads(x, w))
        stored(values, at, heads(x, v))
        return keys * 2

    x, w, v = (reference.integers(*SHAPES[name]).sign() for name in "xwv")
    memory, at = reference.integers(2, 2, 16, 32), torch.tensor([7, 0, 3, 4])
    exact = memory.double()
    wanted = function(x.double(), w.double(), v.double(), *ALIASES[name](exact), at)
    assert_same(compiled_for(reference, function, codegen)(x, w, v, *ALIASES[name](memory), at), wanted)
    assert_same(memory, exact)


def test_a_scaled_operand_may_be_changed_before_the_backward_pass(reference):
    x, w = reference.integers(8, 8), reference.integers(8, 8).requires_grad_()
    result, wanted = compiled_for(reference, lambda x, w: (x * 2) @ w)(x, w), 2 * x.double().sum(0)
    x.zero_()
    result.sum().backward()
    assert_same(w.grad, wanted[:, None].expand(8, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_eagers_dtypes(reference, dtype):
    def function(x, w, v):
        with torch.autocast("cpu", dtype):
            h = x + x @ w
            with torch.autocast("cpu", enabled=False):
                wide = h @ v
            return [h, wide, (h * root(h)) @ v]

    compiled = compiled_for(reference, function)
    found, wanted = (outcome(call, arguments_of(function, torch.float32, True))[0] for call in (compiled, function))
    for ours, eager in zip(found, wanted, strict=True):
        assert ours.dtype == eager.dtype and relative_error(ours, eager.double()) < 0.01


def test_a_second_derivative_is_refused_as_under_inductor(reference):
    x, w = reference.integers(8, 8).requires_grad_(), reference.integers(8, 8).requires_grad_()
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        result = compiled_for(reference, lambda x, w: (x @ w).tanh())(x, w)
        torch.autograd.grad(result.sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.every_case
def test_a_graph_may_be_run_backward_twice(reference):
    x, w = reference.integers(8, 8).requires_grad_(), reference.integers(8, 8)
    total = compiled_for(reference, lambda x, w: (x @ w).relu() @ w, codegen=True)(x, w).sum()
    assert torch.equal(*(torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2)))


def test_random_numbers_are_drawn_in_eagers_order(reference):
    def function(x, w, v):
        first = F.dropout(x @ w, 0.5)
        noise = torch.randint_like(x, 3)
        return first + (x + noise) @ v + F.dropout(x @ v, 0.5), torch.rand(3)

    tensors, results = [reference.integers(16, 16).sign() for _ in range(3)], []
    for call in (function, compiled_for(reference, function, options={"fallback_random": True})):
        torch.manual_seed(1)
        results.append(call(*tensors))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_epilogue_past_its_limits_is_not_refused_under_batch_invariance(reference):
    def function(x, w):
        h = x @ w
        return [h + number for number in range(70)]

    x, w = reference.integers(8, 8), reference.integers(8, 8)
    with gs.batch_invariant():
        assert_same(torch.stack(compiled_for(reference, function)(x, w)), torch.stack(function(x.double(), w.double())))


def test_a_product_that_is_too_large_for_the_kernels_is_left():
    for options in ({}, {"emulate_precision_casts": True}):
        assert compiled_for(None, torch.mm, options=options)(meta(2**31, 8), meta(8, 8)).shape == (2**31, 8)


EXTREMES = {
    "amax": lambda h: h.amax(-1),
    "amin": lambda h: h.abs().amin(0, keepdim=True),
    "max": lambda h: h.max(),
    "norm": lambda h: torch.linalg.vector_norm(h, torch.inf, -1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EXTREMES)
def test_the_gradient_of_an_extreme_finds_its_place(reference, name, dtype):
    def function(x, w, v, bias):
        h = (x @ w).to(dtype) * bias.to(dtype)
        return EXTREMES[name](h), h @ v.detach().to(dtype)

    x, w, v, bias = arguments_of(function, torch.bfloat16, trains=True)
    extremes, _ = compiled_for(reference, function)(x, w, v, bias)
    (gradient,) = torch.autograd.grad(extremes, bias, extremes.detach().reciprocal())
    # Each extreme is proportional to one element of the bias, whichever that is.
    assert float(gradient.double() @ bias.detach().double()) == pytest.approx(extremes.numel(), rel=0.01)


def test_a_copy_of_a_result_shares_no_memory_with_a_view_of_it(reference):
    def function(x, w):
        h = (x @ w).relu()
        return h.clone(), h[1], h @ w

    copy, view, _ = compiled_for(reference, function, codegen=True)(reference.integers(8, 8), reference.integers(8, 8))
    assert copy.untyped_storage() is not view.untyped_storage()


def assert_exactly_as_eager(backend, function, arguments, **options):
    """Compares the results, their strides and the gradients. `arguments()` gives the same tensors afresh."""
    expected, _ = outcome(function, arguments())
    found, _ = outcome(compiled_for(backend, function, fullgraph=True, **options), arguments())
    for ours, wanted in zip(found, expected, strict=True):
        assert torch.equal(ours.double(), wanted.double()) and ours.stride() == wanted.stride()


def signs(*shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("is_returned", [False, True])
def test_rope_by_complex_numbers_keeps_the_layout_of_its_heads(reference, is_returned, trains):
    def function(x, w, table):
        pairs = torch.view_as_complex(heads(x, w).float().unflatten(-1, (-1, 2)))
        rotated = torch.view_as_real(pairs * torch.view_as_complex(table))
        return [rotated if is_returned else (rotated + 1).as_strided((8, 64), (64, 1)) * 2]

    assert_exactly_as_eager(
        reference, function, lambda: [signs(2, 4, 64).requires_grad_(trains), signs(64, 64), signs(4, 16, 2).float()]
    )


def test_a_slice_of_a_joined_product_may_be_read_by_its_strides(reference):
    def function(x, w, cos):
        q, k, v = (x @ w).chunk(3, -1)
        q, k = (rope(part.unflatten(-1, (2, 32)), cos, cos) for part in (q, k))
        return q, k, v[1].as_strided((4, 32), (192, 2)) + 1

    assert_exactly_as_eager(reference, function, lambda: [signs(2, 4, 64), signs(64, 192), signs(4, 1, 32)])


def inverse_of(order, start=0):
    return torch.zeros_like(order).index_put([order], torch.arange(start, start + len(order)))


def added_into(base, index, rows):
    return base.index_put([index], rows, accumulate=True)


# Each takes 12 rows and the order that sorts 12 keys, and says how many of its scatters become gathers in training.
SCATTERS = {
    "each token twice": (1, lambda h, order: h[:6][order // 2]),
    "sorted": (1, lambda h, order: h[order]),
    "unsorted": (1, lambda h, order: h[inverse_of(order)]),
    "put": (1, lambda h, order: torch.ones_like(h).index_put([order], h)),
    "put from columns": (1, lambda h, order: h.new_ones(12, 32).index_put([order], h.T.contiguous().T)),
    "put in FP8": (1, lambda h, order: (low := h.detach().to(torch.float8_e4m3fn)).index_put([order], low)),
    "put into columns": (0, lambda h, order: h.new_ones(32, 12).T.index_put([order], h)),
    "added to zeros": (1, lambda h, order: added_into(h.new_zeros(4, 32), order // 3, h)),
    "added to ones": (0, lambda h, order: added_into(h.new_ones(4, 32), order // 3, h)),
    "too many tokens": (0, lambda h, order: h[order // 2]),
    "remainders": (0, lambda h, order: h[:6][order % 6]),
    "part of the order": (0, lambda h, order: h[order[:6]]),
    "sorted values": (0, lambda h, order: h[(order // 2).sort().values]),
    "counted from -1": (0, lambda h, order: h[:6][inverse_of(order, -1) // 2]),
    "one row for all": (0, lambda h, order: torch.ones_like(h).index_put([order], h[:1])),
    "columns": (0, lambda h, order: h[:, :12][:, order]),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((name, False) for name in SCATTERS), ("unsorted", True)])
def test_only_a_scatter_by_a_permutation_becomes_a_gather(reference, monkeypatch, name, dynamic):
    (count, scatter), gathered, gather = SCATTERS[name], [], permutations._gather
    monkeypatch.setattr(permutations, "_gather", lambda *arguments: gathered.append(gather(*arguments)))

    def function(h, x, w, ends, keys):
        return scatter(h, keys.sort(stable=True).indices), torch._grouped_mm(x, w.mT, ends)

    def arguments():
        ends, keys = torch.tensor([8, 16], dtype=torch.int32), torch.arange(12) * 7 % 5
        return [signs(12, 32).requires_grad_(), signs(16, 32), signs(2, 24, 32), ends, keys]

    assert_exactly_as_eager(reference, function, arguments, dynamic=dynamic)
    assert len(gathered) == count
