"""`recipe="fp8_block"`: what `convert` gives it to, and the kernels that it then runs."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith.ir.gemm import Gemm
from gemmsmith.passes.steps import Launch, TorchCall
from gemmsmith.planning.gpus import GPUS
from gemmsmith.runtime import cache, executable
from tests.compiling import compiled_for, results_of
from tests.support import meta, relative_error

RECIPE = {"recipe": "fp8_block"}


@pytest.mark.parametrize("format", ["fp8_group", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("shape", [(256, 136), (2, 160, 75)], ids=str)
def test_a_transposed_tensor_is_quantised_as_its_copy_is(backend, shape, format):
    turned = backend.normal(*shape).mT
    ours, expected = gs.quantize(turned, format), gs.quantize(turned.contiguous(), format)
    assert torch.equal(ours.codes.view(torch.uint8), expected.codes.view(torch.uint8))
    assert torch.equal(ours.scales, expected.scales)


@pytest.mark.parametrize("make", [gs.nn.Linear, gs.nn.GatedMLP])
def test_no_tensor_is_transposed_by_a_copy(monkeypatch, make):
    steps, planned = [], executable.planned

    def noting(program, tensors, sizes, settings, gpu=None, *others):
        steps.extend(planned(program, tensors, sizes, settings, GPUS["h100"], *others).lowered.steps)
        return planned(program, tensors, sizes, settings, gpu, *others)

    monkeypatch.setattr(executable, "planned", noting)
    result = make(1024, 1536, False, "meta", torch.bfloat16, **RECIPE)(meta(3, 640, 1024).requires_grad_())
    result.backward(torch.empty_like(result))
    assert not [step.label for step in steps if isinstance(step, TorchCall) and step.label]
    gemms = [step.kernel for step in steps if isinstance(step, Launch) and isinstance(step.kernel, Gemm)]
    assert all(operand.format for gemm in gemms if gemm.k for operand in gemm.operands)
    assert any(getattr(step.kernel, "has_rows", False) for step in steps if isinstance(step, Launch))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_gated_mlp_gives_what_its_layers_do(backend, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    fused, x = gs.nn.GatedMLP(128, 256, True, backend.device, dtype, **RECIPE), backend.normal(2, 72, 128, dtype=dtype)
    apart, plain = copy.deepcopy(fused), gs.nn.GatedMLP(128, 256, True, backend.device, torch.float64)
    apart.up_proj.register_forward_hook(lambda *_: None)
    plain.load_state_dict(fused.state_dict())
    with torch.autocast(backend.device, torch.bfloat16, autocast):
        results = [results_of(model, model, [x], trains=True) for model in (fused, apart)]
    for ours, theirs, exact in zip(*results, results_of(plain, plain, [x.double()], True), strict=True):
        assert relative_error(ours, exact) <= 1.1 * relative_error(theirs, exact) + 1e-6
        assert relative_error(ours, theirs) <= 0.6 * relative_error(theirs, exact) + 1e-6


def test_convert_gives_it_to_the_layers_that_can_train(capsys):
    frozen = gs.nn.Linear(64, 64, format="int8")
    model = nn.Sequential(nn.Linear(64, 640), gs.nn.GatedMLP(64, 64), nn.Linear(64, 64), frozen, gs.nn.Experts(1, 8, 8))
    weights = list(model.parameters())
    gs.nn.summary(gs.nn.convert(model, ignore=["2"], **RECIPE))
    assert [name for name, layer in model.named_modules() if getattr(layer, "recipe", None)] == [
        "0", "1.gate_proj", "1.up_proj", "1.down_proj", "4",
    ]  # fmt: skip
    assert all(new is old for new, old in zip(model.parameters(), weights, strict=True))
    printed = capsys.readouterr().out
    assert printed.count("float32, trains in fp8_block") == 5
    assert "it has a format, and so takes no recipe" in printed


def test_convert_refuses_it_beside_a_format():
    model = nn.Sequential(nn.Linear(64, 64))
    with pytest.raises(ValueError, match="chooses its own formats"):
        gs.nn.convert(model, "fp8_block", **RECIPE)
    with pytest.raises(ValueError, match="recipe='fp8' is unknown"):
        gs.nn.convert(model, recipe="fp8")
    assert type(model[0]) is nn.Linear


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "mixtral", "gpt_oss", "llama4_text"])
def test_a_transformers_model_trains_with_it(quick_backend, family):
    pytest.importorskip("transformers")
    from gemmsmith.compat.transformers import convert
    from tests.compat.families import IDS, tiny
    from tests.compat.test_compiled_families import Logits

    # With every expert chosen, no rounding changes the routing.
    stock = tiny(family, torch.bfloat16, num_experts_per_tok=4).to(quick_backend.device)
    ours, exact, ids = Logits(convert(copy.deepcopy(stock), **RECIPE)), Logits(stock.double()), [IDS.to(stock.device)]
    assert all(layer.recipe for name, layer in ours.named_modules() if name.endswith(".experts"))
    assert not getattr(ours.model.lm_head, "recipe", None)
    expected = torch.cat([one.flatten() for one in results_of(exact, exact, ids, trains=True)[1:]])
    for call in (ours, compiled_for(quick_backend, ours))[: 1 + (family in ("llama", "mixtral"))]:
        gradients = torch.cat([one.flatten() for one in results_of(call, ours, ids, trains=True)[1:]])
        assert 0.02 < relative_error(gradients, expected) < 0.2  # In bf16 it is under 0.015.


@pytest.mark.parametrize("is_general", [False, True])
def test_it_warns_of_experts_that_are_left(is_general):
    pytest.importorskip("transformers")
    from gemmsmith.compat.transformers import convert
    from tests.compat.families import tiny

    model = tiny("mixtral", torch.bfloat16)
    for layer in model.model.layers:
        layer.mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0].softmax(-1)
        layer.mlp.experts.has_post_expert_norm = True
    with pytest.warns(UserWarning, match=r"recipe='fp8_block' missed .* a pointwise gate"):
        (gs.nn.convert if is_general else convert)(convert(model), **RECIPE)
    assert model.model.layers[0].mlp.experts.recipe is None


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_experts_that_have_it_refuse_a_format(family):
    pytest.importorskip("transformers")
    from gemmsmith.compat.transformers import convert
    from tests.compat.families import tiny

    model = convert(tiny(family, torch.bfloat16), **RECIPE)
    with pytest.raises(ValueError, match="experts has recipe='fp8_block', which chooses its own formats"):
        convert(model, "fp8_row", ignore=["*_proj"])


# What is saved, and what is shared.


class Projections(nn.Module):
    def __init__(self, device, dtype=torch.bfloat16):
        super().__init__()
        self.layers = nn.ModuleList(gs.nn.Linear(256, n, False, device, dtype, **RECIPE) for n in (256, 128, 128))

    def forward(self, x):
        x = 2 * x
        return torch.cat([layer(x) for layer in self.layers], -1)


def saved_bytes(model, call, x):
    """Counts what is saved for the backward pass besides the weights, by dtype."""
    saved, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def pack(tensor):
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call(x)
    totals = Counter()
    for tensor in saved.values():
        totals[tensor.dtype] += tensor.nbytes
    return totals


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("compiler", [None, "ours", "aot_eager_decomp_partition"])
def test_layers_that_share_an_input_save_it_once_in_fp8(native, compiler, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = Projections(native.device, dtype), native.normal(4, 128, 256, dtype=dtype).requires_grad_()
    call = (
        compiled_for(native, model)
        if compiler == "ours"
        else torch.compile(model, backend=compiler)
        if compiler
        else model
    )
    with torch.autocast(native.device, torch.bfloat16, autocast):
        assert saved_bytes(model, call, x) == {torch.float8_e4m3fn: x.numel(), torch.float32: x.numel() // 32}
        ours = results_of(call, model, [x], trains=True)
        alone = results_of(lambda x: torch.cat([layer(2 * x) for layer in model.layers], -1), model, [x], trains=True)
    for result, wanted in zip(ours, alone, strict=True):
        assert relative_error(result, wanted) < 0.005


def test_a_gated_mlp_saves_its_input_in_fp8_and_not_its_gates_result(native):
    mlp, x = gs.nn.GatedMLP(128, 512, False, native.device, torch.bfloat16, **RECIPE), native.normal(256, 128)
    saved = saved_bytes(mlp, mlp, x.requires_grad_())
    assert (saved[torch.float8_e4m3fn], saved[torch.bfloat16]) == (x.numel(), 2 * 256 * 512 * 2)


def test_an_input_that_has_changed_is_quantised_again(native):
    first, second, _ = Projections(native.device).layers
    x = native.normal(8, 256).requires_grad_() * 2
    first(x)
    x[:, :128] = 0
    assert torch.equal(second(x), second(x.clone()))
    buffer = native.normal(8, 256)
    first(buffer)
    buffer.data.neg_()
    assert torch.equal(second(buffer), second(buffer.clone()))


def test_shared_codes_do_not_outlive_their_input(reference):
    layer, x = Projections("cpu").layers[0], reference.normal(8, 256).requires_grad_() * 2
    result = layer(x)
    (codes,) = [weakref.ref(one) for one in result.grad_fn.saved_tensors if one.dtype == torch.float8_e4m3fn]
    del x, result
    assert codes() is None


def test_a_second_derivative_is_refused(reference):
    layer, x = Projections("cpu").layers[0], reference.normal(8, 256).requires_grad_()
    (gradient,) = torch.autograd.grad(layer(x).sum(), layer.weight, create_graph=True)
    assert torch.equal(
        gradient, torch.func.grad(lambda w: functional_call(layer, {"weight": w}, x).sum())(layer.weight)
    )
    with pytest.raises(RuntimeError, match="first derivatives only"):
        (gradient.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("make", [gs.nn.Linear, gs.nn.GatedMLP])
def test_no_second_derivative_is_taken_for_zero(reference, make, checkpointed):
    layer, x = make(64, 64, False, "cpu", torch.bfloat16, **RECIPE), reference.normal(8, 64).requires_grad_()
    result = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
    weight, grad = next(layer.parameters()), torch.ones_like(result, requires_grad=True)
    of_x, of_weight = torch.autograd.grad(result, (x, weight), grad, create_graph=True)
    for gradient, source in ((of_x, weight), (of_x, grad), (of_weight, x)):
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.grad(gradient.sum() + source.sum(), source, retain_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("recipe", [RECIPE, {}])
def test_a_first_trace_passes_its_check_under_no_grad(reference, recipe):
    cache.clear()
    x, routing = reference.normal(8, 256), (torch.zeros(8, 1, dtype=torch.int64), torch.ones(8, 1))
    experts = gs.nn.Experts(2, 256, 64, dtype=torch.bfloat16, **recipe)
    for layer, inputs in ((Projections("cpu"), (x,)), (experts, (x, *routing))):
        assert torch.equal(torch.jit.trace(layer, inputs)(*inputs), layer(*inputs))


def test_a_sparse_input_is_refused_by_its_name(reference):
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        Projections("cpu").layers[0](reference.normal(8, 256).to_sparse())
