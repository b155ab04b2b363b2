"""`gs.compile` on blocks as people write them: what fuses, what is left, and that the values are right."""

import copy
import os
import subprocess
import sys
import textwrap
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith.frontend.inductor.backend import Backend
from gemmsmith.planning.gpus import GPUS
from tests.compiling import assert_as_accurate, compiled_for, launches_of, results_of
from tests.passes.test_joining import ROTATIONS, as_llama, half_split
from tests.support import assert_same, ends, meta

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Block(nn.Module):
    """A decoder layer, with a few of the usual choices."""

    def __init__(self, rotate=half_split, head_norm=False, bias=False, width=128):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, n, bias=bias) for n in (width, 64, 64, width))
        self.gate, self.up, self.down = (
            nn.Linear(width, 192, bias),
            nn.Linear(width, 192, bias),
            nn.Linear(192, width, bias),
        )
        self.gains = nn.ParameterList(torch.rand(n) + 0.5 for n in (width, width, 32, 32))
        self.rotate, self.head_norm = rotate, head_norm

    def forward(self, x, cos, sin, caches=None, positions=None):
        normed = as_llama(x, self.gains[0])
        q, k, v = (layer(normed).unflatten(-1, (-1, 32)) for layer in (self.q, self.k, self.v))
        if self.head_norm:
            q, k = as_llama(q, self.gains[2]), as_llama(k, self.gains[3])
        q, k, v = self.rotate(q.transpose(1, 2), cos, sin), self.rotate(k.transpose(1, 2), cos, sin), v.transpose(1, 2)
        if caches:
            k, v = (cache.index_copy_(2, positions, new) for cache, new in zip(caches, (k, v), strict=True))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))
        normed = as_llama(x, self.gains[1])
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Stack(nn.Module):
    def __init__(self, count=2, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(count))

    def forward(self, x, cos, sin, caches=None, positions=None):
        for number, block in enumerate(self.blocks):
            x = block(x, cos, sin, caches and caches[2 * number :][:2], positions)
        return x


class Gpt2Block(nn.Module):
    def __init__(self, approximate="tanh", dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 136), nn.Linear(136, 64)
        self.approximate, self.dropout = approximate, nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)), approximate=self.approximate)))


class Lora(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.base = nn.Linear(width, 136).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 16, bias=False), nn.Linear(16, 136, bias=False)

    def forward(self, x):
        result = self.base(x)
        return (result + self.up(self.down(x.to(self.down.weight.dtype))) * 2.0).to(result.dtype)


class JoinedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(64, 272), nn.Linear(136, 64)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class JoinedQkv(nn.Module):
    """With `by_complex`, it rotates as Llama's own code does."""

    def __init__(self, by_complex=False):
        super().__init__()
        self.qkv, self.by_complex = nn.Linear(128, 256), by_complex

    def forward(self, x, cos, sin):
        q, k, v = (part.unflatten(-1, (-1, 32)) for part in self.qkv(x).split([128, 64, 64], -1))
        q, k = (self.rotate(heads, cos[:, None], sin[:, None]) for heads in (q, k))
        return F.scaled_dot_product_attention(*(heads.transpose(1, 2) for heads in (q, k, v)), enable_gqa=True)

    def rotate(self, heads, cos, sin):
        if not self.by_complex:
            return half_split(heads, cos, sin)
        wide = torch.promote_types(heads.dtype, torch.float32)
        turns = torch.complex(cos[..., :16].to(wide), sin[..., :16].to(wide))
        pairs = torch.view_as_complex(heads.to(wide).unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).type_as(heads)


def block_inputs(backend, sequences=2, tokens=9):
    angles = backend.normal(tokens, 32, dtype=torch.float32)
    return backend.normal(sequences, tokens, 128), angles.cos().bfloat16(), angles.sin().bfloat16()


def on(backend, module):
    return module.to(backend.device, torch.bfloat16)


def explained(model, *inputs, gpu="h100"):
    return gs.explain(gs.compile(model), *inputs, gpu=gpu)


@pytest.mark.parametrize("options", [{}, {"head_norm": True, "bias": True}], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_decoder_layers(backend, trains, options):
    assert_as_accurate(backend, on(backend, Stack(**options)), block_inputs(backend), trains)


@pytest.mark.parametrize(
    "make", [Gpt2Block, lambda: Gpt2Block("none"), Lora, JoinedGate], ids=["tanh", "erf", "lora", "joined"]
)
def test_other_blocks(backend, make):
    assert_as_accurate(backend, on(backend, make()), [backend.normal(3, 11, 64)], trains=True)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("by_complex", [False, True])
def test_rope_on_a_joined_qkv_product(backend, by_complex, trains):
    model, inputs = on(backend, JoinedQkv(by_complex)), block_inputs(backend)
    with torch.set_grad_enabled(trains):
        forward = explained(model, *inputs).plans[0]
    assert sorted(bool(member.rotary.form.rotation) for member in forward.gemm.members) == [False, True, True]
    assert_as_accurate(backend, model, inputs, trains)


@pytest.mark.every_case
@pytest.mark.parametrize("by_complex", [False, True])
def test_inductor_takes_its_parts_as_they_then_lie(reference, by_complex):
    assert_as_accurate(reference, on(reference, JoinedQkv(by_complex)), block_inputs(reference), True, codegen=True)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_lora_shares_the_accumulator_of_a_quantised_layer(backend, format):
    model, x = on(backend, Lora(width=128)), backend.normal(3, 11, 128)
    model.base = gs.nn.convert(nn.Sequential(model.base), format)[0]
    report = explained(model, x.requires_grad_())
    assert [len(plan.gemm.adapters) for plan in report.plans if plan.gemm.is_quantized] == [1, 1]
    exact = copy.deepcopy(model)
    exact.base = nn.Linear(128, 136, device=backend.device).requires_grad_(False)
    exact.base.load_state_dict({"weight": model.base.weight.dequantize(torch.float32), "bias": model.base.bias})
    expected = results_of(exact.double(), exact, [x.double()], trains=True)
    for result, wanted in zip(results_of(compiled_for(backend, model), model, [x], True), expected, strict=True):
        assert (result - wanted).norm() <= 2**-7 * wanted.norm()


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.every_case)])
def test_the_error_is_at_most_that_of_torch_compile(reference, trains):
    model, inputs = on(reference, Stack(head_norm=True)), block_inputs(reference)
    assert_as_accurate(reference, model, inputs, trains, codegen=True)


def test_a_residual_stream_is_rounded_once(backend):
    def stream(x, weight):
        for _ in range(4):
            x = x + (x > 0).to(x.dtype) @ weight  # In bf16, 256 + 1 is 256.
        return x

    x, weight = torch.full((40, 64), 256.0).bfloat16(), torch.eye(64).bfloat16()
    result = compiled_for(backend, stream)(x.to(backend.device), weight.to(backend.device))
    assert_same(result.cpu(), x.double() + 4)


@pytest.mark.parametrize("rotate", ROTATIONS, ids=lambda rotate: rotate.__name__)
@pytest.mark.parametrize("head_norm", [False, True])
def test_a_layer_at_decode_is_four_launches(reference, rotate, head_norm):
    model, caches = (
        on(reference, Stack(rotate=rotate, head_norm=head_norm)),
        [reference.normal(2, 2, 16, 32) for _ in range(4)],
    )
    with torch.no_grad():
        report = explained(model, *block_inputs(reference, 2, 1), caches, torch.tensor([5]))
    assert launches_of(report) == ["gemm"] * 8 and not report.left
    assert [number for number, plan in enumerate(report.plans) if plan.gemm.partial_input] == [2, 4, 6]
    assert (
        sum(bool(member.rotary and member.rotary.length) for plan in report.plans for member in plan.gemm.members) == 4
    )


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize("tokens", [1, 3])
def test_heads_go_into_a_static_cache(backend, tokens, codegen):
    if codegen and backend.name == "interpreted":
        pytest.skip("the reference and the simulator show that Inductor keeps the store")
    model, inputs = on(backend, Stack()), block_inputs(backend, 2, tokens)
    caches, positions = (
        [backend.normal(2, 2, 16, 32) for _ in range(4)],
        torch.tensor([5, 2, 9][:tokens]).to(backend.device),
    )
    before, exact = [cache.clone() for cache in caches], [cache.double() for cache in caches]
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(*(one.double() for one in inputs), exact, positions)
        result = compiled_for(backend, model, codegen)(*inputs, caches, positions)
    for ours, wanted in zip([result, *caches], [expected, *exact], strict=True):
        torch.testing.assert_close(ours.double(), wanted, atol=0.06, rtol=0.03)
    untouched = [at for at in range(16) if at not in positions]
    assert all(torch.equal(new[:, :, untouched], old[:, :, untouched]) for new, old in zip(caches, before, strict=True))


def test_what_fuses_in_training(reference):
    report = explained(
        on(reference, Stack(1)), *(one.requires_grad_(one.ndim == 3) for one in block_inputs(reference, 2, 40))
    )
    assert launches_of(report) == ["gemm"] * 15
    assert [len(plan.gemm.segments) for plan in report.plans if plan.gemm.segment_axis] == [3, 2, 3]


def test_dropouts_mask_and_the_bias_gradient_fuse(reference):
    report = explained(on(reference, Gpt2Block(dropout=0.5)), reference.normal(3, 40, 64).requires_grad_())
    assert [torch.bool in [one.layout.dtype for one in plan.gemm.inputs] for plan in report.plans[:2]] == [False, True]
    assert any(output.layout.partial for plan in report.plans for output in plan.gemm.outputs)


def test_dropout_keeps_one_mask_for_both_passes(backend):
    weight = torch.eye(64, device=backend.device).bfloat16()
    x = (backend.integers(40, 64).abs() + 1).requires_grad_()
    result = compiled_for(backend, lambda x: F.dropout(x @ weight, 0.5))(x)
    result.sum().backward()
    assert 0.4 < (result == 0).float().mean() < 0.6
    assert_same(result.detach(), x.detach().double() * x.grad)


@pytest.mark.parametrize("autocast", [False, True])
def test_an_fp32_adapter_shares_the_accumulator_only_under_autocast(reference, autocast):
    model = Lora()
    model.base.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        report = explained(model, reference.normal(3, 11, 64).requires_grad_())
    assert sum(plan.gemm.segment_axis == "k" for plan in report.plans) == 2 * autocast
    assert not report.left and any(plan.gemm.precision for plan in report.plans) != autocast


@pytest.mark.parametrize("shapes", [[(70, 200), (200, 64)], [(900, 9, 4), (900, 4, 3)]])
def test_fp32_and_tiny_products_are_taken_on_hopper(backend, shapes):
    def layer(a, b):
        return (a @ b).relu() + 1

    a, b = (backend.integers(*shape, dtype=torch.float32) for shape in shapes)
    assert [plan.gemm.precision for plan in explained(layer, a, b).plans] == ["ieee"]
    with gs.batch_invariant(backend.name in ("interpreted", "triton")):  # Only then is Triton given them.
        assert_same(compiled_for(backend, layer)(a, b), layer(a.double(), b.double()))


def _scaled_mm(backend, rows):
    a, b = backend.integers(32, 512).to(torch.float8_e4m3fn), backend.integers(48, 512).to(torch.float8_e4m3fn)
    scales = [
        2.0 ** backend.integers(*shape, dtype=torch.float32) for shape in ([(32, 1), (1, 48)] if rows else [(), ()])
    ]
    return (
        lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16).relu(),
        [a, b, *scales],
        lambda a, b, first, second: (a @ b.T * first * second).relu(),
    )


def _grouped_mm(backend, _):
    ends = torch.tensor([8, 8, 40], dtype=torch.int32, device=backend.device)
    return (
        lambda a, b: torch._grouped_mm(a, b.mT, ends).relu(),
        [backend.integers(40, 32), backend.integers(3, 24, 32)],
        lambda a, b: torch.cat([a[:8] @ b[0].T, a[8:] @ b[2].T]).relu(),
    )


def _of(function, *shapes):
    return lambda backend, _: (function, [backend.integers(*shape) for shape in shapes], function)


PRODUCTS = {
    "mm": _of(torch.mm, (40, 24), (24, 56)),
    "addmm": _of(lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=-1), (40, 56), (40, 24), (24, 56)),
    "bmm": _of(lambda a, b: torch.bmm(a, b).abs(), (3, 40, 24), (3, 24, 56)),
    "baddbmm": _of(lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5), (40, 1), (3, 40, 24), (3, 24, 56)),
    "einsum": _of(lambda a, b: torch.einsum("bik,jbk->jbi", a, b) * 2, (3, 40, 24), (56, 3, 24)),
    "scaled by rows": lambda backend, _: _scaled_mm(backend, True),
    "scaled": lambda backend, _: _scaled_mm(backend, False),
    "grouped": _grouped_mm,
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_every_kind_of_product_is_taken(backend, kind):
    function, tensors, exact = PRODUCTS[kind](backend, None)
    report = gs.explain(gs.compile(function), *tensors, gpu="h100")
    assert len(report.plans) == 1 and not report.left
    with gs.batch_invariant():  # So that it is taken on any chip.
        assert_same(compiled_for(backend, function)(*tensors), exact(*(one.double() for one in tensors)))


@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8_block"])
def test_quantised_weights_fuse_too(backend, format):
    model, inputs = gs.nn.convert(on(backend, Stack()), format), block_inputs(backend, 2, 1)
    with torch.no_grad():
        assert launches_of(explained(model, *inputs)) == ["gemm"] * 8
        torch.testing.assert_close(compiled_for(backend, model)(*inputs), model(*inputs), atol=0.06, rtol=0.03)


@pytest.mark.parametrize(
    ("gpu", "shapes", "dtype", "reason"),
    [
        ("a100", [(64, 64), (64, 64)], torch.float32, "PyTorch's kernels for float32 are faster"),
        ("a100", [(900, 9, 4), (900, 4, 3)], torch.bfloat16, "fill little of a tile"),
        ("a100", [(64, 64), (64, 64)], torch.bfloat16, "never been timed on the A100"),
        (None, [(64, 64), (64, 64)], torch.bfloat16, "not on a GPU"),
    ],
)
def test_a_product_that_would_lose_is_left_and_says_why(gpu, shapes, dtype, reason):
    tensors = [torch.ones(shape, dtype=dtype) for shape in shapes]
    report = explained(lambda a, b: a @ b, *tensors, gpu=gpu)
    assert not report.plans and reason in report.left[0][1] and reason in repr(report)
    with gs.batch_invariant():
        assert not explained(lambda a, b: a @ b, *tensors, gpu=gpu).left


def test_on_an_untimed_chip_a_product_that_fuses_is_taken():
    report = explained(lambda a, b: (a @ b).relu(), meta(64, 64), meta(64, 64), gpu="a100")
    assert report.absorbed == (("mm", "relu"),) and report.plans[0].schedule.backend == "triton"


@pytest.mark.parametrize("codegen", [False, True])
def test_one_graph_serves_every_size(reference, codegen):
    model = on(reference, Stack(1))
    compiled = compiled_for(reference, model, codegen, dynamic=True)
    for number, (sequences, tokens) in enumerate([(3, 7), (2, 21), (5, 2)]):
        inputs = block_inputs(reference, sequences, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = results_of(compiled, model, inputs, trains=True)
        for result, eager in zip(results, results_of(model, model, inputs, trains=True), strict=True):
            assert (result - eager).norm() <= 0.03 * eager.norm()


def test_a_row_has_the_same_bits_at_any_token_count_once_that_is_asked(backend):
    model, x = on(backend, JoinedGate()), backend.normal(70, 64)
    compiled = compiled_for(backend, model)
    with torch.no_grad():
        compiled(x)
        with gs.batch_invariant():
            with pytest.raises(RuntimeError, match="recompile"), torch.compiler.set_stance("fail_on_recompile"):
                compiled(x)
            whole = compiled(x)
            assert all(torch.equal(compiled(x[:rows]), whole[:rows]) for rows in (1, 5))


def test_activation_checkpointing(backend):
    class Checkpointed(Stack):
        def forward(self, x, cos, sin):
            for block in self.blocks:
                x = checkpoint(block, x, cos, sin, use_reentrant=False)
            return x

    assert_as_accurate(backend, on(backend, Checkpointed()), block_inputs(backend), trains=True)


def test_warm_covers_a_compiled_model(idle_gpu, monkeypatch):
    from gemmsmith import backends

    compiled, warmed = compiled_for(None, Gpt2Block().bfloat16(), dynamic=True), set()
    monkeypatch.setattr(backends, "compile_kernels", lambda kernels, advance: warmed.update(kernels))
    bind, needed = backends.bind, set()
    monkeypatch.setattr(
        backends, "bind", lambda plan, device: needed.update(backends.kernels_of(plan)) or bind(plan, device)
    )
    with torch.no_grad():
        with gs.warm(600):
            compiled(torch.ones(2, 5, 64).bfloat16())
        for tokens in (3, 77, 300):
            compiled(torch.ones(2, tokens, 64).bfloat16())
    assert len(needed) > 2 and needed <= warmed


def test_a_users_passes_and_settings_are_kept(reference):
    class Negating(CustomGraphPass):
        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
                node.target = torch.ops.aten.neg.default

        def uuid(self):
            return None

    a, before = reference.integers(8, 8), torch._inductor.config.get_config_copy()
    compiled = compiled_for(reference, lambda a: (a @ a).relu(), options={"post_grad_custom_pre_pass": Negating()})
    assert_same(compiled(a), -a.double() @ a.double())
    assert torch._inductor.config.get_config_copy() == before
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        gs.compile(lambda a: a @ a, options={"no_such": 1})(a)
    with pytest.raises(TypeError, match="takes no backend"):
        gs.compile(torch.mm, backend="eager")


@pytest.mark.parametrize(
    ("gpu", "dtype", "options", "pads"),
    [
        ("h100", torch.bfloat16, {}, False),
        ("h100", torch.bfloat16, {"shape_padding": True}, True),
        ("h100", torch.float32, {}, True),
        ("a100", torch.bfloat16, {}, True),
    ],
)
def test_inductor_pads_only_where_pytorch_may_keep_the_products(gpu, dtype, options, pads):
    seen, a = [], torch.ones(5, 5, dtype=dtype)
    options = options | {"joint_custom_post_pass": lambda _: seen.append(torch._inductor.config.shape_padding)}
    torch.compile(lambda a: a @ a, backend=Backend(GPUS[gpu], codegen=False), options=options)(a)
    assert seen == [pads]


@pytest.mark.parametrize(("options", "threshold"), [({}, 17), ({"unroll_reductions_threshold": 2}, 2)])
def test_sums_are_unrolled_further_only_beside_experts(options, threshold):
    seen, a, offsets = [], torch.ones(16, 16, dtype=torch.bfloat16), torch.tensor([16], dtype=torch.int32)
    note = {"joint_custom_post_pass": lambda _: seen.append(torch._inductor.config.unroll_reductions_threshold)}
    backend = Backend(GPUS["h100"], codegen=False)
    torch.compile(lambda a: F.grouped_mm(a, a[None], offs=offsets), backend=backend, options=options | note)(a)
    torch.compile(lambda a: a @ a, backend=backend, options=note)(a)
    assert seen == [threshold, torch._inductor.config.unroll_reductions_threshold]


def test_a_token_s_unrolled_sum_is_rounded_once(quick_backend):
    tokens, choices = 24, 12
    x, weights = quick_backend.integers(tokens, 64), quick_backend.integers(choices, 32, 64)
    offsets = ends(quick_backend, *[tokens] * choices)
    order = torch.arange(tokens * choices, device=x.device).view(tokens, choices).T.flatten()

    def summed(x, order):
        rows = F.grouped_mm(x[order // choices], weights.mT, offs=offsets)
        return rows[order.argsort()].view(tokens, choices, -1).sum(1)

    x[:, 0], weights[:, :, 0] = 16, 8  # A running sum in bf16 would now lose bits.
    rows = (x.double() @ weights.double().mT).bfloat16()
    assert_same(compiled_for(quick_backend, summed)(x, order), rows.double().sum(0))


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, name = project["entry-points"]["torch_dynamo_backends"]["gemmsmith"].split(":")
    a = torch.ones(8, 8, dtype=torch.bfloat16)
    with gs.batch_invariant(), torch.profiler.profile() as profile:
        assert torch.equal(torch.compile(torch.mm, backend=getattr(import_module(module), name))(a, a), a * 8)
    assert "gemmsmith::compiled" in {event.name for event in profile.events()}


@pytest.mark.every_case
def test_a_restarted_process_compiles_nothing(tmp_path):
    script = """
        import torch, gemmsmith as gs
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(16, 16).bfloat16(), torch.randn(4, 16).bfloat16()
        with gs.batch_invariant(), torch.profiler.profile() as profile:
            gs.compile(lambda x: layer(x).relu())(x).sum().backward()
        calls = sum(event.name == "gemmsmith::compiled" for event in profile.events())
        print(calls, counters["inductor"]["fxgraph_cache_miss"], float(layer.weight.grad.sum()))
    """
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(gs.__file__).parents[1]),
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], env=environment, text=True).split()
        for _ in range(2)
    )
    assert (first[:2], second) == (["2", "2"], ["2", "0", first[2]])


@pytest.mark.gpu
def test_reduce_overhead_replays_a_decode_step(gpu):
    model, caches = on(gpu, Stack()), [gpu.normal(2, 2, 16, 32) for _ in range(4)]
    copies, compiled = [cache.clone() for cache in caches], gs.compile(model, mode="reduce-overhead")
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    torch._dynamo.utils.counters.clear()
    for position in range(6):
        inputs, positions = block_inputs(gpu, 2, 1), torch.tensor([position], device="cuda")
        with torch.no_grad():
            result, expected = compiled(*inputs, caches, positions).clone(), model(*inputs, copies, positions)
        torch.testing.assert_close([result, *caches], [expected, *copies], atol=0.06, rtol=0.03)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
