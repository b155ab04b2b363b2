"""A fused function stores into a static KV cache as the plain one does, or is refused."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs
from tests.passes.test_joining import half_split, launches
from tests.support import assert_same, meta


def heads(x, weight, size=32):
    return (x @ weight.T).unflatten(-1, (-1, size)).transpose(1, 2)


def attending(x, wq, wk, wv, cos, sin, keys, values, positions):
    q, k, v = (heads(x, weight, keys.shape[-1]) for weight in (wq, wk, wv))
    keys.index_copy_(2, positions, half_split(k, cos, sin))
    values[:, :, positions] = v
    return keys, half_split(q, cos, sin)


def attention_tensors(backend, tokens=3):
    shapes = (2, tokens, 40), (128, 40), (64, 40), (64, 40), (tokens, 32), (tokens, 32), (2, 2, 9, 32), (2, 2, 9, 32)
    positions = torch.tensor([7, 0, 4, 2][:tokens], device=backend.device, dtype=torch.int64)
    return [*(backend.integers(*shape).sign() for shape in shapes), positions]


def assert_stores_alike(fused, function, tensors):
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
    results, expected = fused(*tensors), function(*wide)
    results, expected = (found if type(found) is tuple else (found,) for found in (results, expected))
    for result, exact in zip((*results, *tensors), (*expected, *wide), strict=True):
        assert (result is None) == (exact is None)
        if exact is not None:
            assert_same(result, exact)
            assert [result is tensor for tensor in tensors] == [exact is tensor for tensor in wide]


def test_keys_and_values_go_into_their_caches(backend):
    assert_stores_alike(gs.fuse(attending), attending, attention_tensors(backend))


def test_on_hopper_all_of_that_is_one_launch():
    shapes = (4, 1, 4096), (4096, 4096), (1024, 4096), (1024, 4096), (1, 128), (1, 128), *[(4, 8, 512, 128)] * 2
    names = launches(gs.fuse(attending), *(meta(*shape) for shape in shapes), meta(1, dtype=torch.int64))
    assert [name for name in names if name != "finish"] == ["gemm"]


def assigning(index, change=lambda k: k):
    def store(cache, positions, k):
        cache[index(positions)] = change(k)

    return store


STORES = {
    "returned": lambda cache, positions, k: cache.index_copy_(-2, positions, k),
    "keywords": lambda cache, positions, k: cache.index_copy_(dim=2, index=positions, source=k),
    "beside its values": lambda cache, positions, k: (k, cache.index_copy_(2, positions, k), k.relu()),
    "scaled and kept": lambda cache, positions, k: (cache.index_copy_(2, positions, k * 2), k * 2),
    "transposed": lambda cache, positions, k: (
        cache.transpose(1, 2).index_copy_(1, positions, k.transpose(1, 2)) is None or None
    ),
    "ellipsis": assigning(lambda at: (..., at, slice(None))),
    "one sequence": assigning(lambda at: (1, slice(None), at), lambda k: k[0]),
    "broadcast": assigning(lambda at: (slice(None), slice(None), at), lambda k: k[0, :1]),
    "new dimension": assigning(lambda at: (None, ..., at, slice(16)), lambda k: k[..., 16:]),
    "integer after": assigning(lambda at: (..., at, 5), lambda k: k[..., 0]),
    "columns": assigning(lambda at: (0, 0, slice(3), at), lambda k: k[0, 0, :, :3]),
}


@pytest.mark.parametrize("name", STORES)
def test_each_spelling_of_a_store(backend, name):
    def function(x, weight, cache, positions):
        return STORES[name](cache, positions, heads(x, weight))

    x, _, weight, *_, cache, positions = attention_tensors(backend)
    assert_stores_alike(gs.fuse(function), function, [x, weight, cache, positions])


def observed(function):
    def call(*tensors):
        with FlopCounterMode(display=False):
            return function(*tensors)

    return call


def only_storing(x, wq, wk, wv, cos, sin, keys, values, positions):
    keys[:, :, positions] = heads(x, wk)


ROUTES = {
    "directly": lambda function: function,
    "under a dispatch mode": observed,
    "aot_eager": functools.partial(torch.compile, backend="aot_eager", fullgraph=True),
    "inductor": functools.partial(torch.compile, fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("function", [attending, only_storing])
def test_every_route_stores(native, function, route):
    fused = ROUTES[route](gs.fuse(function))
    for tokens in (3, 4, 1, 0):
        assert_stores_alike(fused, function, attention_tensors(native, tokens))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 32)
        self.register_buffer("keys", torch.zeros(1, 2, 6, 16))

    def forward(self, x, positions):
        self.keys[:, :, positions] = self.project(x).unflatten(-1, (2, 16)).transpose(1, 2)
        return self.keys


@pytest.mark.parametrize("route", ["directly", "aot_eager"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_is_a_cache_too(mode, route):
    plain, fused = Caching(), gs.fuse(Caching())
    fused.load_state_dict(plain.state_dict())
    step = ROUTES[route](fused)
    for position in (0, 1, -1):
        x, positions = torch.randn(1, 1, 8), torch.tensor([position], dtype=torch.int32)
        with mode():
            assert step(x, positions) is fused.keys
            torch.testing.assert_close(fused.keys, plain(x, positions))


@pytest.mark.parametrize("route", ["directly", "under a dispatch mode", "compiled"])
def test_a_gradient_is_refused(route):
    fused = ROUTES.get(route, functools.partial(torch.compile, backend="aot_eager"))(module := gs.fuse(Caching()))
    with pytest.raises(ValueError, match=r"test_writes.py, line.*no_grad"):
        fused(torch.randn(1, 1, 8), torch.tensor([0]))
    assert not module.keys.any()


@pytest.mark.parametrize(
    "store",
    [
        lambda cache, at, k: cache.index_copy_(2, at, k + cache[:, :, :3]),
        lambda cache, at, k: (cache.clone(), cache.index_copy_(2, at, k)),
        lambda cache, at, k: k @ cache.index_copy_(2, at, k).mT,
        lambda cache, at, k: cache.index_copy_(2, at, k)[:, :, :5],
        lambda cache, at, k: cache.index_copy_(2, at, k).contiguous(),
        lambda cache, at, k: (cache.index_copy_(2, at, k), cache),
        lambda cache, at, k: cache.index_copy_(2, at, k).index_copy_(2, at, -k),
        lambda cache, at, k: cache.clone().index_copy_(2, at, k),
        lambda cache, at, k: cache.contiguous().index_copy_(2, at, k),
        lambda cache, at, k: (cache.flatten(0, 1).index_copy_(1, at, k.flatten(0, 1)), k)[1],
        lambda cache, at, k: k.index_copy_(2, at, k),
        lambda cache, at, k: cache.index_copy_(2, at, k.float()),
        lambda cache, at, k: cache.index_copy_(2, at, k[:1]),
        lambda cache, at, k: cache.index_copy_(2, at[None], k),
        lambda cache, at, k: cache.index_copy(2, at, k),
        assigning(lambda at: (slice(None), slice(None), at), lambda k: 0),
        assigning(lambda at: (slice(None), slice(None), at), lambda k: k[:, :, :2]),
        assigning(lambda at: (..., at, at)),
        assigning(lambda at: (slice(None), slice(None), slice(3))),
    ],
)
def test_anything_else_is_refused_before_it_writes(reference, store):
    x, _, weight, *_, cache, positions = attention_tensors(reference)
    before = cache.clone()
    with pytest.raises(ValueError, match=r"cannot fuse .*test_writes.py, line"):
        gs.fuse(lambda x, weight, cache, at: store(cache, at, heads(x, weight)))(x, weight, cache, positions)
    assert torch.equal(cache, before)


@pytest.mark.parametrize("form", [lambda function: function, functools.partial(torch.compile, backend="aot_eager")])
def test_so_is_reading_the_cache_under_another_name(reference, form):
    def function(x, weight, cache, same, positions):
        cache.index_copy_(2, positions, k := heads(x, weight))
        return k + same[:, :, :3]

    x, _, weight, *_, cache, positions = attention_tensors(reference)
    with pytest.raises(ValueError, match="overlaps"):
        form(gs.fuse(function))(x, weight, cache, cache, positions)


@pytest.mark.parametrize("route", ROUTES)
def test_the_caches_may_be_parts_of_one_buffer(reference, route):
    *others, keys, values, positions = attention_tensors(reference)
    both = torch.stack([keys, values])

    def step(function, keys, values):
        _, q = function(*others, keys, values, positions)
        return q[:, :2, :, None] * keys[:, :, None] + values[:, :, None]

    result = ROUTES[route](functools.partial(step, gs.fuse(attending)))(both[0], both[1])
    assert torch.equal(result, step(attending, keys, values))
    assert torch.equal(both, torch.stack([keys, values]))
