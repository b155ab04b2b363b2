"""One program serves every size, and compilers, exports and PyTorch's other tools see it for what it is."""

import collections
import dataclasses
import functools
import gc
import os
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs
from gemmsmith.frontend import programs
from gemmsmith.frontend.tracer import trace
from gemmsmith.runtime import cache, executable
from tests.support import assert_same, exact

X, W = torch.ones(2, 4), torch.ones(4, 2)
BF16 = {"dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    cache.clear()


@pytest.fixture
def built(monkeypatch):
    calls, record = [], programs.record
    monkeypatch.setattr(programs, "record", lambda *arguments: calls.append(arguments) or record(*arguments))
    return calls


def python(code, **environment):
    """Runs code in a new process, and returns the last line that it printed."""
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()[-1]


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def layers(device, **options):
    options |= {"device": device, **BF16}
    return gs.nn.Linear(128, 128, **options), gs.nn.GatedMLP(128, 128, **options), gs.nn.Experts(2, 128, 128, **options)


def inputs_of(layer, tokens, device="cpu"):
    x = torch.randn(tokens, 128, device=device, **BF16)
    routing = torch.arange(tokens, device=device)[:, None] % 2, torch.ones(tokens, 1, device=device)
    return (x, *routing) if isinstance(layer, gs.nn.Experts) else (x,)


FORMATS = [{}, {"format": "mxfp4"}, {"format": "fp8_block", "activation_format": "fp8_group"}]


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_module_builds_its_program_once_and_traces_nothing(native, options, built, monkeypatch):
    monkeypatch.setattr(trace._Mode, "__enter__", None)
    for layer in layers(native.device, **options):
        built.clear()
        for tokens in (1, 0, 2, 128, 37):
            x, *routing = inputs_of(layer, tokens, native.device)
            layer(x.requires_grad_(), *routing).sum().backward()
            assert x.grad.shape == x.shape
        assert len(built) == 1


def heads(x, w, bias, keep):
    g, u = F.linear(x, w, bias).chunk(2, -1)
    y = (F.relu(g) * u * keep).view(x.shape[0], 2, 4).float()
    return y, (y * x.shape[0]).sum((1, 2))


@pytest.mark.parametrize("first", [0, 1, 5])
def test_a_function_is_traced_once_for_all_token_counts(native, first, built):
    for tokens in (first, 0, 1, 2, 8, 16, 33):
        inputs = [native.integers(*shape) for shape in ((tokens, 8), (16, 8), (1, 16), (tokens, 1))]
        for result, expected in zip(gs.fuse(heads)(*inputs), heads(*(item.double() for item in inputs)), strict=True):
            assert_same(result, expected)
    assert len(built) == 1


def by_size(x, w):
    return (x @ w).relu() if x.shape[0] > 4 else -(x @ w)


def test_a_branch_on_a_size_is_traced_once_for_each_way(built):
    counter = CompileCounterWithBackend("aot_eager")
    for fused in (gs.fuse(by_size), compiled(gs.fuse(by_size), backend=counter, dynamic=True)):
        for tokens in (3, 9, 2, 7, 4, 5):
            assert torch.equal(fused(x := torch.ones(tokens, 6), w := torch.ones(6, 8)), by_size(x, w))
        assert counter.frame_count == 2 or len(built) == 2


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_token_count_may_depend_on_data(native, compiler):
    _, mlp, experts = layers(native.device)
    weight, fused = (
        gs.quantize(native.normal(128, 128), "mxfp4"),
        gs.fuse(lambda x, w: F.silu(x @ w.T).view(x.shape[0], 2, -1)),
    )

    def model(x, ids, weights, keep):
        rows = keep.nonzero()[:, 0]
        return fused(experts(mlp(gs.linear(x[rows], weight)), ids[rows], weights[rows]), weight).sum((0, 1))

    counter = CompileCounterWithBackend(compiler)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(model, backend=counter)
        for count in (0, 1, 6):
            x, *rest = *inputs_of(experts, 9, native.device), torch.arange(9, device=native.device) < count
            results = [function(x.requires_grad_(), *rest) for function in (fast, model)]
            torch.testing.assert_close(*results)
            torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))
    assert counter.frame_count == 1


@dataclasses.dataclass
class Clamp:
    limit: float

    def __call__(self, z):
        return z.clamp(max=self.limit)


class Clamping(torch.nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.settings = types.SimpleNamespace(limit=limit)

    def forward(self, z):
        return z.clamp(max=self.settings.limit)


def closing_over(state, read):
    return lambda z: z.clamp(max=read(state))


ACTIVATIONS = {
    "tuple": lambda limit: closing_over((-limit, limit), lambda bounds: bounds[1]),
    "integers": lambda limit: closing_over([[int(limit)]], lambda nest: nest[0][0]),
    "ordered": lambda limit: closing_over(collections.OrderedDict(top=limit), lambda bounds: bounds["top"]),
    "tensor": lambda limit: closing_over({"top": torch.full((2,), limit)}, lambda bounds: bounds["top"]),
    "object": lambda limit: closing_over(Clamp(limit), lambda clamp: clamp.limit),
    "partial": lambda limit: functools.partial(torch.clamp, max=limit),
    "dataclass": Clamp,
    "module": Clamping,
    "method": lambda limit: Clamping(limit).forward,
    "pytorch's module": lambda limit: torch.nn.Hardtanh(0.0, limit),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_functions_with_one_code_keep_their_own_values(kind):
    low, high = (ACTIVATIONS[kind](limit) for limit in (1.0, 3.0))

    def both(first, second):
        return [gs.matmul(X, W, activation=function).amax() for function in (first, second)]

    for form in (both, compiled(both)):
        assert form(low, high) == [1, 3] and form(high, low) == [3, 1]


SCALE = 2.0


@pytest.mark.parametrize("form", [lambda function: function, compiled])
def test_an_attribute_that_changes_is_never_stale(form, monkeypatch):
    layer = Clamping(1.0)
    layer.bias = torch.nn.Parameter(torch.ones(2))
    activation = lambda z: layer(z) + layer.bias  # noqa: E731
    function = form(
        lambda x: gs.matmul(gs.matmul(x, W, activation=activation), W[:2], activation=lambda z: F.relu(z) * SCALE)
    )
    function(X).sum().backward()
    assert layer.bias.grad.tolist() == [8, 8]
    layer.settings.limit, layer.bias = 2.0, torch.nn.Parameter(torch.zeros(2) + 3)
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    assert function(X).amax() == 100


@pytest.mark.parametrize("form", [lambda function: function, compiled])
def test_a_class_s_number_is_as_fresh_as_in_pytorch(form):
    class Settings:
        scale = 2.0

    activation = lambda z: z * Settings.scale  # noqa: E731
    ours, plain = form(lambda x: gs.matmul(x, W, activation=activation)), form(lambda x: activation(x @ W))
    for Settings.scale in (2.0, 6.0):  # PyTorch 2.11 does not guard on it either.
        assert torch.equal(ours(X), plain(X))


def test_a_function_that_counts_its_calls_is_traced_once():
    calls = []
    fused = gs.fuse(lambda x, w, by: calls.append(x.shape) or x @ w * by)
    assert [fused(X[:rows], W, rows * 1.0).amax() for rows in (1, 2, 1)] == [4, 8, 4] and len(calls) == 1


@pytest.mark.parametrize("kind", ["closure", "method", "module", "tensor", "unknown container"])
def test_no_cache_keeps_a_module_or_its_tensors_alive(kind):
    class Layer(torch.nn.Linear):
        slope = 2

        def scaled(self, z):
            return z * self.slope + self.bias

        def forward(self, x):
            bias, held = self.bias, collections.deque([self])
            forms = {"closure": lambda z: self.scaled(z), "method": self.scaled, "tensor": lambda z: z + bias}
            forms |= {"module": self.inner, "unknown container": lambda z: z * held[0].slope}
            return gs.linear(x, self.weight, activation=forms[kind])

    layer = Layer(4, 2)
    layer.inner = torch.nn.LeakyReLU()
    layer(X).sum().backward()
    references = [weakref.ref(item) for item in (layer, layer.inner, layer.weight, layer.bias)]
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_inductors_cache_hits_in_a_second_process(tmp_path):
    code = """
import torch, gemmsmith as gs
fused = gs.fuse(lambda x, w: (x @ w.T).tanh())
model, weight = gs.nn.GatedMLP(32, 32), gs.quantize(torch.randn(32, 32), "fp8_row")
torch.compile(lambda x: fused(model(x), weight), fullgraph=True)(torch.randn(8, 32)).sum().backward()
counts = torch._dynamo.utils.counters["inductor"]
print(counts["fxgraph_cache_miss"], counts["fxgraph_cache_hit"])"""
    assert [python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["2 0", "0 2"]


class Everything(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layers = torch.nn.ModuleList(layer for options in FORMATS for layer in layers(device, **options))

    def forward(self, x, ids, weights):
        for layer in self.layers:
            x = x + (layer(x, ids, weights) if isinstance(layer, gs.nn.Experts) else layer(x))
        return gs.linear(gs.quantize(x, "fp8_group"), self.layers[6].weight, activation=torch.square)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_runs_and_trains_in_another_process_at_other_sizes(native, strict, tmp_path):
    model, tokens = Everything(native.device), {0: torch.export.Dim("tokens")}
    example = inputs_of(model.layers[2], 5, native.device)
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=[tokens] * 3, strict=strict), tmp_path / "model.pt2"
    )
    cases = [inputs_of(model.layers[2], count, native.device) for count in (1, 130)]
    torch.save([(inputs, model(*inputs).detach()) for inputs in cases], tmp_path / "data.pt")
    code = f"""
import torch, gemmsmith
model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
print([torch.equal(model(*inputs), expected) for inputs, expected in torch.load({str(tmp_path / "data.pt")!r})])"""
    assert python(code) == "[True, True]"


def test_an_export_has_gradients_to_second_order():
    mlp, x = gs.nn.GatedMLP(4, 6, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    exported = torch.export.export(mlp, (x,)).module()
    assert torch.autograd.gradcheck(exported, [x], check_forward_ad=True) and torch.autograd.gradgradcheck(
        exported, [x]
    )


def test_a_thread_that_outlives_main_can_meet_a_new_function():
    code = """
import threading, torch, gemmsmith as gs
weight = gs.quantize(torch.randn(32, 32), "fp8_row")
call = lambda rows: print(len(gs.linear(torch.ones(rows, 32).bfloat16(), weight, activation=lambda z: z * rows)))
call(3)
threading.Thread(target=lambda: (threading.main_thread().join(), call(7))).start()"""
    assert python(code) == "7"


def test_a_trace_does_not_disturb_a_compiled_function_on_another_thread():
    other, results = compiled(lambda x: x + 1), []
    other(X)

    def waiting(x, w):
        thread = threading.Thread(target=lambda: results.append(other(torch.ones(2, 4))))
        thread.start()
        thread.join()
        return x @ w

    gs.fuse(waiting)(X, W)
    assert torch.equal(results[0], X + 1)


def test_another_threads_settings_cannot_poison_a_cached_plan(monkeypatch):
    seen, templated, plan_for = [], executable.templated, executable.plan_for
    monkeypatch.setattr(executable, "plan_for", lambda *terms: seen.append(terms[-1]) or plan_for(*terms))
    with gs.reserve_sms(0), gs.batch_invariant(False), monkeypatch.context() as patch:
        patch.setattr(
            executable, "templated", lambda *terms: (gs.reserve_sms(8), gs.batch_invariant(), templated(*terms))[2]
        )
        gs.matmul(X, W)
    assert seen == [(False, 0, False)]


def test_the_flop_counter_sees_our_products():
    x, (_, mlp, experts) = torch.randn(8, 128, **BF16), layers("cpu")
    weights, out = gs.quantize(torch.randn(2, 128, 128), "fp8_row"), torch.empty(8, 128, **BF16)
    for function, products in (
        (lambda: mlp(x), 3),
        (lambda: mlp(x).sum().backward(), 7),
        (lambda: experts(*inputs_of(experts, 8)), 3),
        (lambda: gs.matmul(x, weights[0].T, out=out), 1),
        (lambda: gs.grouped_matmul(x, weights.mT, offsets=torch.tensor([3, 8])), 1),
        (lambda: gs.grouped_matmul([x, x], list(weights.mT)), 2),
    ):
        with FlopCounterMode(display=False) as counter:
            function()
        assert counter.get_total_flops() == products * 2 * 8 * 128 * 128


def test_the_flop_counter_may_be_imported_after_gemmsmith():
    code = """
import torch, gemmsmith as gs
from torch.utils.flop_counter import FlopCounterMode
with torch.inference_mode(), FlopCounterMode(display=False) as counter:
    gs.linear(torch.ones(2, 3), torch.ones(5, 3))
print(counter.get_total_flops())"""
    assert python(code) == "60"


def test_the_profiler_names_each_operation(native):
    linear, mlp, experts = layers(native.device)
    x, *routing = inputs_of(experts, 4, native.device)
    with torch.profiler.profile() as profile:
        gs.fuse(by_size)(experts(mlp(linear(x)), *routing), linear.weight).sum().backward()
    names = {event.name for event in profile.events()}
    assert {
        f"gemmsmith::{name}{way}" for name in ("linear", "gated_mlp", "moe", "by_size") for way in ("", "_backward")
    } <= names
    assert native.device == "cpu" or any(name.startswith("gemmsmith_bf16_") and "silu_mul" in name for name in names)


@pytest.mark.parametrize("form", ["matmul", "fused", "moe"])
def test_torch_func_and_forward_mode(form):
    w, ids = torch.randn(2, 8, 4, dtype=torch.float64), torch.tensor([[0], [1], [0]])
    ours, plain = {
        "matmul": (lambda x: gs.matmul(x, w[0].T, activation="gelu"), lambda x: F.gelu(x @ w[0].T)),
        "fused": (gs.fuse(gate := lambda x: F.silu(x @ w[0].T) * (x @ w[1].T) / x.shape[0]), gate),
        "moe": (
            lambda x: gs.moe(x, w, w[:, :4], ids, x[:, :1], gate=torch.mul),
            lambda x: (w[ids[:, 0], :4] @ torch.mul(*(w[ids[:, 0]] @ x[..., None]).chunk(2, 1)))[..., 0] * x[:, :1],
        ),
    }[form]
    x = torch.randn(3, 4, dtype=torch.float64)
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(transform(ours)(x), transform(plain)(x))
    torch.testing.assert_close(torch.vmap(ours)(torch.stack([x, -x])), torch.stack([plain(x), plain(-x)]))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_quantised_left_operand_stays_on_the_left_when_compiled(native, compiler):
    a, b = gs.quantize(native.integers(32, 32), "mxfp8"), native.integers(32, 32)
    left, right = compiled(lambda a, b: (a @ b, b @ a.T), backend=compiler)(a, b)
    assert_same(left, exact(a.dequantize(), b))
    assert_same(right, exact(b, a.dequantize().T))
