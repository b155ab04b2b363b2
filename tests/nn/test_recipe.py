"""`recipe="fp8_block"`: what `convert` gives it to, and the kernels that it then runs."""

import copy

import pytest
import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.ir.gemm import Gemm
from gemmsmith.passes.steps import Launch, TorchCall
from gemmsmith.planning.gpus import GPUS
from gemmsmith.runtime import executable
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
    assert [True, False] in [sorted((out.layout.row_major for out in gemm.outputs), reverse=True) for gemm in gemms]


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
        "0", "1.gate_proj", "1.up_proj", "1.down_proj",
    ]  # fmt: skip
    assert all(new is old for new, old in zip(model.parameters(), weights, strict=True))
    printed = capsys.readouterr().out
    assert printed.count("float32, trains in fp8_block") == 4
    assert "it has a format, and so takes no recipe" in printed and "experts have no FP8 recipe" in printed


def test_convert_refuses_it_beside_a_format():
    model = nn.Sequential(nn.Linear(64, 64))
    with pytest.raises(ValueError, match="chooses its own formats"):
        gs.nn.convert(model, "fp8_block", **RECIPE)
    with pytest.raises(ValueError, match="recipe='fp8' is unknown"):
        gs.nn.convert(model, recipe="fp8")
    assert type(model[0]) is nn.Linear


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_a_transformers_model_trains_with_it(quick_backend, family):
    pytest.importorskip("transformers")
    from gemmsmith.compat.transformers import convert
    from tests.compat.families import IDS, tiny
    from tests.compat.test_compiled_families import Logits

    stock = tiny(family, torch.bfloat16).to(quick_backend.device)
    ours, exact, ids = Logits(convert(copy.deepcopy(stock), **RECIPE)), Logits(stock.double()), [IDS.to(stock.device)]
    assert not getattr(ours.model.lm_head, "recipe", None)
    expected = torch.cat([one.flatten() for one in results_of(exact, exact, ids, trains=True)[1:]])
    for call in (ours, compiled_for(quick_backend, ours))[: 1 + (family == "llama")]:
        gradients = torch.cat([one.flatten() for one in results_of(call, ours, ids, trains=True)[1:]])
        assert 0.02 < relative_error(gradients, expected) < 0.2  # In bf16 it is under 0.015.


def test_it_warns_that_experts_are_left():
    pytest.importorskip("transformers")
    from gemmsmith.compat.transformers import convert
    from tests.compat.families import tiny

    with pytest.warns(UserWarning, match=r"recipe='fp8_block' missed .* experts have no FP8 recipe"):
        convert(tiny("mixtral", torch.bfloat16), **RECIPE)
