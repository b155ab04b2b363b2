"""A fused function gives what the plain one gives, or is refused: in place, with aliases, numbers and containers."""

import collections
import dataclasses
import functools
import math
import sys
import threading
import types
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.frontend.tracer import arithmetic
from gemmsmith.frontend.tracer.trace import MOST_OPERATIONS
from gemmsmith.passes.lower import EPILOGUE_LIMITS
from tests.support import assert_close_with_gradients, assert_same

MOST_INPUTS, MOST_OUTPUTS, MOST_NUMBERS = (own for own, _ in EPILOGUE_LIMITS.values())


def operands(backend, dtype=torch.bfloat16):
    return backend.integers(24, 16, dtype=dtype), backend.integers(16, 32, dtype=dtype)


def small(backend, *shape):
    """Every sum below, in either pass, stays an integer that fp16 holds."""
    return backend.integers(*shape, dtype=torch.float16).sign()


OTHER_USES = {
    "sum": lambda g, u, v: g.sum(),
    "transpose": lambda g, u, v: g.T,
    "product": lambda g, u, v: g @ v,
    "itself": lambda g, u, v: u,
    "slice": lambda g, u, v: u[:, :8],
}


@pytest.mark.parametrize("use", OTHER_USES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_half_of_a_gate_that_is_used_again_gets_both_gradients(backend, use, interleaved):
    def function(x, w, v):
        h = x @ w
        g, u = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, -1)
        return F.relu(g) * u, OTHER_USES[use](g, u, v), v @ v

    inputs = small(backend, 24, 16), small(backend, 16, 32), small(backend, 16, 16)
    assert_close_with_gradients(gs.fuse(function), function, inputs, 0)


def assigned(h):
    h[:] = h.relu()


def assigned_a_number(h):
    h[...] = 2


def assigned_a_row(h, row):
    h[:, :] = row


CHANGES = {
    "setitem": lambda h, row: assigned(h),
    "setitem_number": lambda h, row: assigned_a_number(h),
    "setitem_row": assigned_a_row,
    "copy_": lambda h, row: h.copy_(2 * h + row),
    "copy_wider": lambda h, row: h.copy_(h.float() * 2),
    "zero_": lambda h, row: h.zero_(),
    "fill_": lambda h, row: h.fill_(3),
    "detach_": lambda h, row: h.detach_(),
    "masked_fill_": lambda h, row: h.masked_fill_(h > row, 1),
    "clamp_": lambda h, row: h.clamp_(-2, 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_takes_effect(backend, change):
    def function(x, w, row):
        h = x @ w
        before = h * row
        CHANGES[change](h, row)
        return h + before

    inputs = small(backend, 24, 16), small(backend, 16, 32), small(backend, 32)
    assert_same(gs.fuse(function)(*inputs), function(*(tensor.double() for tensor in inputs)))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_has_its_gradients(backend, change):
    def function(x, w, row):
        h = x @ w
        before = h + row
        CHANGES[change](h, row)
        return h + before

    inputs = small(backend, 24, 16), small(backend, 16, 32), small(backend, 32)
    assert_close_with_gradients(gs.fuse(function), function, inputs, 0)


def partly_assigned(x):
    h = x @ x
    h[0] = 1
    return h


def changed_through_data(x):
    h = x @ x
    h.data.mul_(2)
    return h


def with_a_hook(x):
    h = x @ x
    h.register_hook(lambda grad: 2 * grad)
    return h


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize(
    "function",
    [
        partly_assigned,
        changed_through_data,
        with_a_hook,
        lambda x: Reversed.apply(x @ x),
        lambda x: ((x @ x).double() + 1e10) - 1e10,
        lambda x: x.t_() @ x,
        lambda x: (x @ x).requires_grad_(),
        lambda x: (x @ x).div(2, rounding_mode="floor"),
        lambda x: (x @ x) // 2,
        lambda x: (x @ x).sum(-1, dtype=torch.int32),
        lambda x: (x @ x).max(-1),
        lambda x: torch.cat([x @ x, x], out=x),
        lambda x: torch.add(x @ x, x, out=x),
        lambda x: x @ x + torch.arange(4),
        lambda x: x @ x * (x.stride(0) + x.data_ptr()),
        lambda x: x @ x * (1 + isinstance(x, torch.nn.Parameter)),
        lambda x: x @ x * getattr(x, "scale", 1),
        lambda x: {x @ x},
        lambda x: types.SimpleNamespace(h=x @ x),
    ],
)
def test_what_the_tracer_does_not_know_is_refused(function):
    with pytest.raises(ValueError, match="fuse"):
        gs.fuse(function)(torch.ones(4, 4, requires_grad=True))


@pytest.mark.parametrize("strided", [lambda h: h.T.clone(), lambda h: h[:, :2].unsqueeze(0), lambda h: h[0, 0] * h.T])
def test_a_change_to_a_contiguous_copy_never_reaches_its_original(strided):
    def function(x):
        original = strided(x @ x)
        original.contiguous().add_(1)
        return original

    with pytest.raises(ValueError, match="memory that another view shows"):
        gs.fuse(function)(torch.ones(4, 4))


@pytest.mark.parametrize("form", [lambda f: f, functools.partial(torch.compile, backend="eager", fullgraph=True)])
def test_a_decorator_around_a_fused_function_is_not_skipped(form):
    inner = gs.fuse(lambda x: x @ x)

    @functools.wraps(inner)
    def doubled(x):
        return 2 * inner(x)

    assert form(gs.fuse(doubled))(torch.ones(4, 4)).amax() == 8


def test_a_memoised_function_of_a_size_keeps_a_plain_number():
    scale = functools.cache(lambda width, power: width**power)
    x, w = torch.ones(9, 4), torch.ones(4, 16)
    assert gs.fuse(lambda x, w: x @ w * scale(x.shape[1], -0.5))(x, w).amax() == 2
    assert gs.fuse(lambda w, x: x @ w * scale(x.shape[1], -0.5))(w, x).amax() == 2
    assert type(scale(4, -0.5)) is float


def test_a_number_that_outlives_its_trace_is_its_value():
    kept = []
    x, w = torch.ones(9, 4), torch.ones(4, 16)
    gs.fuse(lambda x, w: kept.append(x.shape[1] / 2) or x @ w)(x, w)
    assert (x * kept[0]).amax() == 2 and torch.mul(x, other=kept[0]).amax() == 2 and type(kept[0] + 1) is float
    assert gs.fuse(lambda w, x: x @ w * kept[0])(w, x).amax() == 8


class Bag(dict):
    """It has attributes besides its items."""


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@pytest.mark.parametrize("make", [threading.local, Bag, Dotted, lambda: type("Settings", (), {})])
@pytest.mark.parametrize("wrap", [lambda by: [by], lambda by: (by,), lambda by: {0: by}])
def test_a_number_on_a_class_or_an_unusual_object_is_never_stale(make, wrap):
    holder, x = make(), torch.ones(4, 4)
    holder.by = wrap(1.0)
    fused = gs.fuse(lambda x: x @ x / holder.by[0])
    for by in (2.0, 4.0, 0.0, -0.0):
        holder.by = wrap(by)
        assert_same(fused(x), x @ x / by)


def test_a_number_behind_a_bound_method_or_from_numpy_is_never_stale():
    table, x = {}, torch.ones(4, 4)
    look_up = table.get
    looks_up, takes = gs.fuse(lambda x: x @ x / look_up("by")), gs.fuse(lambda x, by: x @ x / by)
    for table["by"] in (2.0, 0.0, -0.0):
        assert_same(looks_up(x), x @ x / table["by"])
        assert_same(takes(x, np.float32(table["by"])), x @ x / table["by"])


def test_a_frozen_record_may_be_a_key():
    Key = dataclasses.make_dataclass("Key", ["name"], frozen=True, namespace={"__module__": __name__})
    key = Key("a")
    assert gs.fuse(lambda x: x @ x * {Key("a"): 2}[key])(torch.ones(4, 4)).amax() == 8


@pytest.mark.parametrize("use", [lambda x, h: h.sum(), lambda x, h: h.expand(2, 4, 4), lambda x, h: x])
def test_an_output_keeps_its_gradient_beside_its_detached_self(use):
    def function(x):
        h = x @ x
        value = use(x, h)
        return value, value.detach(), h

    x = torch.ones(4, 4, requires_grad=True)
    (value, detached, _), (expected, *_) = gs.fuse(function)(x), function(x)
    assert not detached.requires_grad
    assert_same(*(torch.autograd.grad(result.sum(), x)[0] for result in (value, expected)))


def test_a_view_of_a_contiguous_copy_shares_no_memory_with_its_original():
    def function(x):
        h = x @ x
        return h, h[:, 2:].contiguous()[0], x.T.contiguous().T

    x = torch.ones(4, 4)
    h, row, copy = gs.fuse(function)(x)
    row.zero_(), copy.zero_()
    assert h.amin() == 4 and x.amin() == 1


@pytest.mark.no_launch
def test_float64_is_kept_where_the_product_has_it(native):
    function = gs.fuse(lambda x, w: ((x @ w).double() + 1e10) - 1e10)
    x, w = operands(native, torch.float64)
    assert_same(function(x, w), x @ w)


WITH_A_NUMBER = {
    "difference": lambda h, s: h * ((1 - s) * 2**40),
    "isinstance": lambda h, s: h * 2 if isinstance(s, float) else h,
    "type": lambda h, s: h * 2 if type(s) is float else h,
    "type_of_a_tensor": lambda h, s: h * 2 if type(h) is torch.Tensor and not isinstance(h, type) else h,
    "floor": lambda h, s: h * math.floor(4 * s),
    "round": lambda h, s: h * round(4 * s),
    "int": lambda h, s: h * int(4 * s),
    "sqrt": lambda h, s: h * math.ceil(math.sqrt(9 * s)),
    "max": lambda h, s: h * max(s, 2),
    "key": lambda h, s: h * {0.5: 3}.get(s, 1),
    "text": lambda h, s: h * len(f"{s:.1f}"),
    "is_integer": lambda h, s: h * (2 + s.is_integer()),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_python_float_behaves_as_one(backend, name):
    def function(x, w, s):
        return WITH_A_NUMBER[name](x @ w, s)

    x, w = operands(backend)
    for number in (1 - 2.0**-40, 0.5, 1.0):  # The first is 1 in fp32.
        assert_same(gs.fuse(function)(x, w, number), function(x.double(), w.double(), number))


@pytest.mark.parametrize("ask", [torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype])
def test_a_function_sees_the_caller_s_mode(backend, ask):
    def function(x, w):
        return (x @ w) * (2 if ask() in (True, torch.float64) else 1)

    (x, w), fused = operands(backend), gs.fuse(function)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, wide_by_default, torch.enable_grad):
        with mode():
            assert_same(fused(x, w), function(x.double(), w.double()))


class wide_by_default:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *_):
        torch.set_default_dtype(torch.float32)


@dataclasses.dataclass
class Options:
    s: float


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (lambda: collections.OrderedDict(s=1.0), lambda o, s: o.update(s=s), lambda o: o["s"]),
        (lambda: collections.defaultdict(float), lambda o, s: o.update(s=s), lambda o: o["s"]),
        (lambda: collections.UserDict(s=1.0), lambda o, s: o.update(s=s), lambda o: o["s"]),
        (lambda: collections.ChainMap({"s": 1.0}), lambda o, s: o.update(s=s), lambda o: o["s"]),
        (lambda: collections.deque([1.0]), lambda o, s: o.append(s), lambda o: o[-1]),
        (lambda: {1.0}, lambda o, s: o.add(s), max),
        (lambda: bytearray([1]), lambda o, s: o.append(int(s)), lambda o: o[-1]),
        (lambda: types.SimpleNamespace(s=1.0), lambda o, s: setattr(o, "s", s), lambda o: o.s),
        (lambda: Options(1.0), lambda o, s: setattr(o, "s", s), lambda o: o.s),
        (lambda: type("Constants", (), {"s": 1.0}), lambda o, s: setattr(o, "s", s), lambda o: o.s),
        (lambda: Options(1.0), lambda o, s: setattr(o, "s", s), lambda o: vars(o)["s"]),
        (lambda: Options(1.0), lambda o, s: setattr(o, "s", s), lambda o: o.s if type(o) is Options else 0),
    ],
)
def test_a_number_in_a_container_is_never_stale(native, make, change, read):
    (x, w), options, function = operands(native), make(), gs.fuse(lambda x, w, o: (x @ w) * read(o))
    for number in (2.0, 4.0):
        change(options, number)
        assert_same(function(x, w, options), number * (x.double() @ w.double()))


VIEWS = {
    "view": lambda h: (h, h.view(-1)),
    "transpose": lambda h: (h, h.T),
    "halves": lambda h: h.chunk(2, -1),
    "whole_and_half": lambda h: (h, h[:, :16]),
}
ALIASES = {"twice": lambda h: (h, h), "equal": lambda h: (h, h * 1), "clone": lambda h: (h, h.clone()), **VIEWS}


@pytest.mark.parametrize("name", ALIASES)
def test_outputs_that_share_memory_may_be_changed_in_place_or_say_why_not(backend, name):
    def changed(form):
        def function(x, w):
            first, second = form(lambda x, w: ALIASES[name](x @ w))(x, w)
            first.mul_(2)
            return first, second

        return function

    inputs = small(backend, 24, 16), small(backend, 16, 32)
    with pytest.raises(RuntimeError, match=r"is a view .*modified inplace") if name in VIEWS else nullcontext():
        assert_close_with_gradients(changed(gs.fuse), changed(lambda plain: plain), inputs, 0)
    for ours, plain in zip(changed(gs.fuse)(*inputs), changed(lambda plain: plain)(*inputs), strict=True):
        assert_same(ours, plain)


def chain(count):
    def function(x, w):
        h = x @ w
        for _ in range(count):
            h = h + h.tanh() / count
        return h

    return function


def test_the_work_is_linear_in_a_function_s_length():
    def calls(count):
        made = []
        x = torch.randn(4, 4, requires_grad=True)
        sys.setprofile(lambda *_: made.append(None))
        try:
            gs.fuse(chain(count))(x, x).sum().backward()
        finally:
            sys.setprofile(None)
        return len(made)

    calls(1)
    assert calls(80) < 4.5 * calls(20)


def test_the_longest_function_meets_no_recursion_limit():
    inputs = [torch.randn(4, 4, dtype=torch.float64) for _ in range(2)]
    function = chain((MOST_OPERATIONS - 1) // 3)
    assert_close_with_gradients(gs.fuse(function), function, inputs, 1e-10)
    with pytest.raises(ValueError, match=f"at most {MOST_OPERATIONS} operations"):
        gs.fuse(chain(10**9))(*inputs)


def summed(x, w, *terms):
    return sum(terms, x @ w)


@pytest.mark.parametrize("shape", [(24, 32), (32,), (24, 1)])
def test_the_most_tensors_run_with_their_gradients(backend, shape):
    inputs = [small(backend, 24, 16), small(backend, 16, 32), *(small(backend, *shape) for _ in range(MOST_INPUTS))]
    assert_close_with_gradients(gs.fuse(summed), summed, inputs, 0)


@pytest.mark.parametrize("count", [MOST_INPUTS + 1, 200])
def test_more_tensors_are_refused(reference, count):
    with pytest.raises(ValueError, match=f"at most {MOST_INPUTS} input tensors"):
        gs.fuse(summed)(*operands(reference), *(reference.integers(24, 32) for _ in range(count)))


def test_the_most_outputs_run_on_the_kernels(backend):
    def multiples(x, w, count):
        return [(x @ w) * factor for factor in range(2, 2 + count)]

    x, w = operands(backend)
    for pair in zip(
        gs.fuse(multiples)(x, w, MOST_OUTPUTS), multiples(x.double(), w.double(), MOST_OUTPUTS), strict=True
    ):
        assert_same(*pair)
    with pytest.raises(ValueError, match=f"at most {MOST_OUTPUTS} output tensors"):
        gs.fuse(multiples)(x, w, MOST_OUTPUTS + 1)


def test_the_most_numbers_run_on_the_kernels(backend):
    inputs = [*operands(backend), *(float(index % 3 - 1) for index in range(MOST_NUMBERS))]
    assert_same(gs.fuse(summed)(*inputs), summed(*(tensor.double() for tensor in inputs[:2]), *inputs[2:]))
    with pytest.raises(ValueError, match=f"at most {MOST_NUMBERS} numbers"):
        gs.fuse(summed)(*inputs, 1.0)


@pytest.mark.gpu
def test_each_operation_has_pytorch_s_dtype_under_autocast(gpu):
    x, w = operands(gpu, torch.float32)
    unary = [name for name in arithmetic.SPELLINGS if name not in ("dropout", "min") and takes_one(name, x)]
    unary = [name for name in unary if not name.endswith("_like")]
    assert len(unary) > 25
    for name in unary:
        function = lambda x, w: spelling(name)(x @ w)  # noqa: B023, E731
        with torch.autocast("cuda", torch.bfloat16):
            assert gs.fuse(function)(x, w).dtype == function(x, w).dtype, name


def spelling(name):
    return next(getattr(owner, name) for owner in (torch, F, torch.special) if hasattr(owner, name))


def takes_one(name, x):
    try:
        return name != "tensor" and isinstance(spelling(name)(x), torch.Tensor)
    except (TypeError, RuntimeError, StopIteration):
        return False
