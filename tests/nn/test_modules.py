import copy
import io

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.nn.utils import parametrize, prune

import gemmsmith as gs
from tests.support import assert_same, relative_error

BF16 = {"dtype": torch.bfloat16}


def with_integers(module, backend):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(backend.integers(*parameter.shape))
    return module


def through(tensor, format):
    """Quantised in the forward pass alone."""
    return tensor + (gs.quantize(tensor.float(), format).dequantize(tensor.dtype) - tensor).detach()


def gradients(function, *leaves):
    result = function()
    weights = (torch.arange(result.numel(), device=result.device) % 5 - 2).view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, leaves, weights)


def test_linear_is_an_nn_linear(native):
    torch.manual_seed(1)
    stock = nn.Linear(24, 16, device=native.device, **BF16)
    torch.manual_seed(1)
    ours = gs.nn.Linear(24, 16, device=native.device, activation="relu", **BF16)
    assert isinstance(ours, nn.Linear) and "activation='relu'" in repr(ours)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    stock.load_state_dict(with_integers(ours, native).state_dict())
    x = native.integers(2, 5, 24).requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected = gradients(lambda: stock.double()(wide).relu(), wide, *stock.double().parameters())
    for result, wanted in zip(gradients(lambda: ours(x), x, *ours.parameters()), expected, strict=True):
        assert_same(result, wanted)


@pytest.mark.parametrize(
    ("format", "activation_format"), [("mxfp4", None), ("fp8_block", "fp8_group"), (None, "fp8_row")]
)
def test_a_quantised_linear_passes_gradients_to_its_input(native, format, activation_format):
    layer = gs.nn.Linear(
        160, 40, device=native.device, activation="silu", format=format, activation_format=activation_format, **BF16
    )
    x = native.normal(2, 9, 160).requires_grad_()
    wide, bias = (own.detach().double().requires_grad_() for own in (x, layer.bias))
    weight = layer.weight.dequantize(torch.float64) if format else layer.weight.detach().double().requires_grad_()

    def exact():
        return F.silu(F.linear(through(wide, activation_format) if activation_format else wide, weight, bias))

    expected = gradients(exact, wide, bias, *[weight] * (not format))
    results = gradients(lambda: layer(x), x, layer.bias, *[layer.weight] * (not format))
    for result, wanted, limit in zip(results, expected, (0.006, 0.008, 0.008, 0.04), strict=False):  # It saves x whole.
        assert relative_error(result, wanted.detach()) < limit
    with torch.no_grad():
        assert relative_error(layer(x), expected[0].detach()) < 0.004


def model(format, device=None):
    options = {"device": device, "format": format, **BF16}
    return nn.ModuleList(
        [gs.nn.Linear(64, 96, **options), gs.nn.GatedMLP(64, 32, **options), gs.nn.Experts(3, 64, 32, True, **options)]
    )


def outputs(modules, device="cpu"):
    x = torch.linspace(-1, 1, 5 * 64, device=device).view(5, 64).bfloat16()
    ids = torch.arange(10, device=device).view(5, 2) % 3
    return torch.cat([modules[0](x), modules[1](x), modules[2](x, ids, x[:, :2])], 1).detach().cpu()


@pytest.mark.parametrize("format", [None, "fp8", "fp8_block", "mxfp4", "int4", "int8", "nvfp4"])
def test_modules_save_load_copy_and_build_on_meta(format):
    first = model(format)
    expected = outputs(first)
    state = load(save({key: tensor.contiguous() for key, tensor in first.state_dict().items()}))
    second, third, fourth = model(format), model(format, "meta").to_empty(device="cpu"), model(format, "meta")
    held = second[0].weight
    second.load_state_dict(state), third.load_state_dict(state), fourth.load_state_dict(state, assign=True)
    assert second[0].weight is held  # So a captured graph sees the new values.
    torch.save(first, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (second, third, fourth, copy.deepcopy(first), pickled, first.float().bfloat16()):
        assert torch.equal(outputs(other), expected)


def test_a_module_built_on_meta_initialises_itself():
    modules = model("mxfp8", "meta").to_empty(device="cpu")
    for module in modules.modules():
        getattr(module, "reset_parameters", lambda: None)()
    for weight in (modules[0].weight, modules[2].gate_up_proj):
        assert 0.9 < weight.dequantize().std() * (3 * 64) ** 0.5 < 1.1


@pytest.mark.gpu
def test_quantised_modules_move_between_devices(gpu):
    modules = model("mxfp4")
    expected = outputs(modules)
    assert relative_error(outputs(modules.cuda(), "cuda"), expected.double()) < 0.004
    assert torch.equal(outputs(modules.cpu()), expected)


def test_a_quantised_module_loads_plain_weights_and_other_checkpoints_names():
    plain, layer = nn.Linear(256, 130), gs.nn.Linear(256, 130, format="fp8_block")
    layer.load_state_dict(plain.state_dict())
    coded = gs.quantize(plain.weight, "fp8_block")
    assert torch.equal(layer.weight.dequantize(), coded.dequantize())
    layer.load_state_dict({"weight": coded.codes, "weight_scale_inv": coded.scales * 2, "bias": plain.bias})
    assert torch.equal(layer.weight.dequantize(), coded.dequantize() * 2)
    for state, message in (
        ({"weight": coded.codes}, "no scales"),
        ({"weight": coded.codes, "weight_scale": coded.scales[:1]}, "scales has shape"),
        ({"weight": plain.weight[1:]}, "must have"),
        ({}, "Missing.*weight_scale"),
        ({"weight": plain.weight, "other": plain.bias}, "Unexpected.*other"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state | {"bias": plain.bias})
        assert "other" in state or torch.equal(layer.weight.dequantize(), coded.dequantize() * 2)


def test_the_state_of_the_first_release_loads():
    state = {
        "weight": torch.tensor([[0x21] * 16], dtype=torch.uint8),
        "weight_scale": torch.tensor([[128]], dtype=torch.uint8),
    }
    layer = gs.nn.Linear(32, 1, bias=False, format="mxfp4")
    layer.load_state_dict(state)
    assert layer(torch.eye(32))[:2, 0].tolist() == [1, 2]
    torch.testing.assert_close(dict(layer.state_dict()), state)


def test_a_gated_mlp_is_its_three_layers_and_respects_their_hooks(native):
    mlp, x = gs.nn.GatedMLP(24, 40, True, native.device, **BF16), native.normal(7, 24).requires_grad_()
    wide, wide_x = copy.deepcopy(mlp).double(), x.detach().double().requires_grad_()
    expected = gradients(
        lambda: wide.down_proj(F.silu(wide.gate_proj(wide_x)) * wide.up_proj(wide_x)), wide_x, *wide.parameters()
    )
    for result, wanted in zip(gradients(lambda: mlp(x), x, *mlp.parameters()), expected, strict=True):
        assert relative_error(result, wanted.detach()) < 0.01
    mlp.up_proj.register_forward_hook(lambda module, args, result: result * 0)
    assert torch.equal(mlp(x), mlp.down_proj.bias.expand(7, -1))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gated_mlp_respects_a_hook_on_all_modules(compiled):
    mlp, x = gs.nn.GatedMLP(24, 40, True), torch.randn(7, 24)
    forward = torch.compile(mlp.forward, backend="eager", fullgraph=True) if compiled else mlp
    with nn.modules.module.register_module_forward_hook(lambda layer, _, y: y * 0 if layer is mlp.up_proj else y):
        assert torch.equal(forward(x), mlp.down_proj.bias.expand(7, -1))


def test_experts_refuse_choices_whose_tokens_lie_in_another_order():
    experts, x = gs.nn.Experts(4, 8, 16), torch.randn(2, 5, 8)
    weights, ids = torch.rand(2, 5, 4).topk(2)
    assert torch.equal(experts(x, ids, weights), experts(x, ids.flatten(0, 1), weights.flatten(0, 1)))
    with pytest.raises(ValueError, match=r"expert_ids has shape \(5, 2, 2\) and x \(2, 5, 8\)"):
        experts(x, ids.transpose(0, 1), weights)
    with pytest.raises(ValueError, match="expert_weights has shape"):
        experts(x, ids, weights.transpose(0, 1))


def doubled_by_a_subclass(layer, name):
    layer.__class__ = type("Doubled", (type(layer),), {name: property(lambda layer: 2 * layer._parameters[name])})


def held_as_a_buffer(layer, name):
    doubled = 2 * getattr(layer, name).detach()
    delattr(layer, name)
    layer.register_buffer(name, doubled)


REPLACEMENTS = {
    "parametrised": lambda layer, name: parametrize.register_parametrization(layer, name, nn.Tanh()),
    "pruned": lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    "shadowed": lambda layer, name: vars(layer).update({name: 2 * getattr(layer, name)}),
    "subclass": doubled_by_a_subclass,
    "buffer": held_as_a_buffer,
}


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_layer_uses_the_tensor_that_its_attribute_gives(how, name):
    mlp, x = gs.nn.GatedMLP(8, 16, True), torch.randn(3, 8)
    REPLACEMENTS[how](mlp.up_proj, name)
    up = F.linear(x, mlp.up_proj.weight, mlp.up_proj.bias)
    torch.testing.assert_close(mlp.up_proj(x), up)
    torch.testing.assert_close(mlp(x), mlp.down_proj(F.silu(mlp.gate_proj(x)) * up))


def test_an_fp8_mlp_is_the_same_with_and_without_gradients(native):
    mlp = gs.nn.GatedMLP(256, 384, device=native.device, format="fp8_block", activation_format="fp8_group", **BF16)
    x = native.normal(2, 9, 256)
    assert relative_error(mlp(x), mlp(x.clone().requires_grad_()).detach().double()) < 0.03
    assert mlp(x[:0]).shape == (0, 9, 256)


def test_the_fp8_recipe_quantises_all_three_products(native):
    layer = gs.nn.Linear(256, 144, device=native.device, recipe="fp8_block", **BF16)
    x, grad = native.normal(2, 72, 256).requires_grad_(), native.normal(2, 72, 144)
    results = layer(x), *torch.autograd.grad(layer(x), (x, layer.weight), grad)
    rows, grads = x.detach().flatten(0, 1), grad.flatten(0, 1)

    def coded(tensor, format="fp8_group"):
        return gs.quantize(tensor, format).dequantize(torch.float64)

    weight = coded(layer.weight, "fp8_block")
    expected = coded(rows) @ weight.T + layer.bias.detach(), coded(grads) @ weight, coded(grads.T) @ coded(rows.T).T
    for result, wanted in zip(results, expected, strict=True):
        assert relative_error(result.view(wanted.shape), wanted) < 0.003  # Leaving out one quantisation gives 0.02.


def test_the_fp8_recipe_trains_as_bf16_does(native):
    def losses(recipe):
        torch.manual_seed(0)
        teacher = nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 16)).to(native.device)
        options = {"device": native.device, "recipe": recipe, **BF16}
        student = nn.Sequential(gs.nn.Linear(128, 128, activation="gelu", **options), gs.nn.Linear(128, 16, **options))
        optimizer, seen = torch.optim.Adam(student.parameters(), 3e-3), []
        for _ in range(300):
            x = native.normal(64, 128)
            loss = F.cross_entropy(student(x).float(), (teacher(x.float()) * 20).softmax(-1).detach())
            optimizer.zero_grad(), loss.backward(), optimizer.step(), seen.append(loss.detach())
        return torch.stack(seen).view(6, 50).mean(1)

    plain, fp8 = losses(None), losses("fp8_block")
    assert plain[-1] < 0.8 * plain[0]
    torch.testing.assert_close(fp8, plain, rtol=0.02, atol=0)


@pytest.mark.parametrize("options", [{}, {"format": "mxfp4"}, {"recipe": "fp8_block"}], ids=str)
def test_modules_compile_and_autocast(native, options):
    mlp = nn.Sequential(
        gs.nn.Linear(32, 64, device=native.device, **options), gs.nn.GatedMLP(64, 32, device=native.device, **options)
    )
    x = native.normal(16, 32, dtype=torch.float32).requires_grad_()
    torch.compiler.reset()
    trained = [parameter for parameter in mlp.parameters() if not isinstance(parameter, gs.QuantizedTensor)]
    with torch.autocast(native.device, torch.bfloat16):
        eager = gradients(lambda: mlp(x), x, *trained)
        compiled = gradients(lambda: torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), x, *trained)
    assert eager[0].dtype == torch.bfloat16
    for result, wanted in zip(compiled, eager, strict=True):
        assert relative_error(result, wanted.detach().double()) < 0.01


def test_convert_keeps_ties_hooks_and_the_optimiser():
    stock = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 20, bias=False))
    stock[3].weight, stock[2].weight = stock[0].weight, stock[1].weight
    calls, ids, optimizer = [], torch.arange(20), torch.optim.SGD(stock.parameters(), 0.01)
    stock[1].register_forward_hook(lambda *_: calls.append(1))
    expected, keys, before = stock(ids), list(stock.state_dict()), stock[1].weight.detach().clone()
    assert gs.nn.convert(stock) is stock and list(stock.state_dict()) == keys
    assert all(type(layer) is gs.nn.Linear for layer in stock[1:])
    torch.testing.assert_close(result := stock(ids), expected)
    result.sum().backward(), optimizer.step()
    assert len(calls) == 2 and not torch.equal(stock[2].weight, before)

    gs.nn.convert(stock, "fp8_row").to("meta")
    assert stock[1].weight is stock[2].weight and stock[1].weight.format == "fp8_row"
    assert stock[3].format is None


def test_convert_works_on_pytorch_s_own_transformer_layer():
    stock, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        expected = stock(x)
        with pytest.warns(UserWarning, match="missed 38%.*self_attn"):
            gs.nn.convert(stock, "fp8_row")
        assert 0 < relative_error(stock(x), expected.double()) < 0.02


def test_a_format_that_one_layer_cannot_take_changes_nothing():
    stock = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 8))
    with pytest.raises(ValueError, match=r"model\.1, format='mxfp4'"):
        gs.nn.convert(stock, "mxfp4")
    assert [type(layer) for layer in stock] == [nn.Linear] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4"}, "format='int4'"),
        ({"activation_format": "mxfp4"}, "activation_format='mxfp4' cannot take rows of 40"),
        ({"activation": "swish"}, "activation='swish'"),
        ({"recipe": "fp4"}, "recipe='fp4'"),
        ({"recipe": "fp8_block", "format": "fp8"}, "leave out format"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gs.nn.Linear(40, 8, **options)
