"""Every format and variant as a module's state, and a fixed scale for its input."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs
from gemmsmith.api.explain import plans_of, target_gpu
from gemmsmith.frontend.recording import thread
from gemmsmith.runtime.settings import settings
from tests.formats.test_weight_formats import assert_same_tensor, checkpoint, decoded
from tests.support import relative_error

KEYS = {"codes": "", "scales": "_scale", "zeros": "_zero_point", "global_scale": "_global_scale"}


def state_of(name, parts):
    return {name + KEYS[part]: tensor for part, tensor in parts.items()}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {}),
        ("int4", {"group": 32, "dtype": torch.float16, "zeros": True}),
        ("int4", {"group": 256, "dtype": torch.float32}),
        ("int8", {}),
        ("nvfp4", {"outer": (1, 1)}),
        ("nvfp4", {"outer": (10, 1)}),
    ],
    ids=str,
)
def test_a_layer_loads_any_variant_and_gives_it_back(format, options, assign):
    parts, x = checkpoint(format, (10, 256), **options), torch.randn(3, 256)
    layer = gs.nn.Linear(256, 10, bias=False, format=format)
    layer.load_state_dict(state := state_of("weight", parts), assign=assign)
    assert relative_error(layer(x), x.double() @ decoded(format, **parts).T) < 1e-6
    assert list(layer.state_dict()) == list(state) and layer.weight.dtype == torch.float32
    for key, tensor in layer.state_dict().items():
        assert tensor.dtype == state[key].dtype and torch.equal(tensor.double(), state[key].double())
        assert key == "weight" or torch.equal(getattr(layer, key).double(), tensor.double())
    assert hasattr(layer, "weight_zero_point") == ("zeros" in parts)


@pytest.mark.parametrize(("format", "part"), [("int4", "zeros"), ("int4", "scales"), ("nvfp4", "global_scale")])
def test_a_state_that_lacks_a_part_is_refused(format, part):
    layer, parts = gs.nn.Linear(128, 8, bias=False), checkpoint(format, (8, 128), zeros=True)
    layer.weight = before = gs.QuantizedTensor.from_parts(format=format, **checkpoint(format, (8, 128), zeros=True))
    before = before.clone()
    del parts[part]
    with pytest.raises(RuntimeError, match=f"no {part}"):
        layer.load_state_dict(state_of("weight", parts))
    assert_same_tensor(layer.weight, before)
    with pytest.raises(AttributeError, match="assign a QuantizedTensor"):
        layer.weight_scale = layer.weight_scale.clone()


def test_plain_values_are_quantised_to_the_layer_s_own_variant():
    layer, values = gs.nn.Linear(128, 8, bias=False), torch.randn(8, 128)
    layer.weight = gs.quantize(torch.ones(8, 128), "int4", group_size=32, symmetric=False)
    layer.load_state_dict({"weight": values})
    assert_same_tensor(layer.weight, gs.quantize(values, "int4", group_size=32, symmetric=False))


def test_int4_takes_the_largest_group_that_fits():
    experts = gs.nn.Experts(2, 384, 96, format="int4")
    assert (experts.gate_up_proj_scale.shape, experts.down_proj_scale.shape) == ((2, 192, 3), (2, 384, 3))
    assert gs.nn.convert(nn.Linear(192, 8), "int4").weight_scale.shape == (8, 3)


@pytest.mark.parametrize(("format", "nbytes"), [("fp8_row", 64 * 132), ("mxfp4", 64 * 68), ("nvfp4", 64 * 72 + 4)])
def test_a_weight_counts_the_bytes_that_it_holds(format, nbytes):
    weight = gs.nn.Linear(128, 64, format=format).weight
    assert weight.nbytes == weight.numel() * weight.element_size() == nbytes


def fixed(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale.double()


def exact(layer, x):
    return F.linear(fixed(x, layer.input_scale), layer.weight.dequantize(torch.float64), layer.bias.double())


@torch.no_grad()
def test_a_fixed_scale_saturates_the_input_and_is_state_that_no_cast_rounds():
    layer, x = gs.nn.Linear(64, 32, format="fp8", activation_format="fp8"), torch.randn(2, 5, 64)
    layer.input_scale = scale = torch.tensor([1 / 300.0])
    assert relative_error(layer(x), exact(layer, x)) < 1e-6
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    other = gs.nn.Linear(64, 32, format="fp8", activation_format="fp8")
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x)) and torch.equal(copy.deepcopy(layer).bfloat16().input_scale, scale)
    with pytest.raises(RuntimeError, match=r"Unexpected.*input_scale"):
        gs.nn.Linear(64, 32, format="fp8").load_state_dict(layer.state_dict())
    for bad in (scale.half(), scale.repeat(2), -scale, 0.5):
        with pytest.raises((TypeError, ValueError), match="input_scale"):
            layer.input_scale = bad
    with pytest.raises(RuntimeError, match="input_scale"):
        other.load_state_dict(layer.state_dict() | {"input_scale": scale * 0})
    assert gs.nn.convert(layer, activation_format="fp8_row").input_scale is None


@pytest.mark.parametrize("scales", [(0.003, 0.003, 0.0002), (0.003, 0.001, 0.0002)])
@torch.no_grad()
def test_a_gated_mlp_uses_each_layer_s_fixed_scale(scales):
    mlp, x = gs.nn.GatedMLP(64, 96, True, format="fp8", activation_format="fp8"), torch.randn(5, 64)
    for layer, scale in zip(mlp.children(), scales, strict=True):
        layer.input_scale = torch.tensor(scale)
    expected = exact(mlp.down_proj, F.silu(exact(mlp.gate_proj, x)) * exact(mlp.up_proj, x))
    assert relative_error(mlp(x), expected) < 1e-6


def kernels_of(module, x):
    calls = []
    thread.interceptor = lambda *call: calls.append(call)
    try:
        module(x)
    finally:
        thread.interceptor = None
    return sum(len(plans_of(*call, settings.read(), target_gpu("h100"))) for call in calls)


@torch.no_grad()
def test_equal_fixed_scales_keep_the_gate_in_one_kernel_until_a_state_parts_them():
    mlp = gs.nn.GatedMLP(128, 128, True, dtype=torch.bfloat16, format="fp8", activation_format="fp8")
    x = torch.randn(5, 128, dtype=torch.bfloat16)
    state = mlp.state_dict() | {f"{name}.input_scale": torch.tensor([0.01]) for name, _ in mlp.named_children()}
    mlp.load_state_dict(state)
    assert kernels_of(mlp, x) == kernels_of(copy.deepcopy(mlp).half(), x.half()) == 2
    assert len({tensor.data_ptr() for tensor in mlp.state_dict().values()}) == len(state)
    compiled, x = torch.compile(mlp.float(), fullgraph=True, backend="aot_eager"), x.float()
    for up_scale in (0.01, 0.002):
        mlp.load_state_dict({"up_proj.input_scale": torch.tensor([up_scale])} if up_scale < 0.01 else state, False)
        assert [layer.input_scale.item() for layer in mlp.children()] == pytest.approx([0.01, up_scale, 0.01])
        expected = exact(mlp.down_proj, F.silu(exact(mlp.gate_proj, x)) * exact(mlp.up_proj, x))
        assert relative_error(mlp(x), expected) < 1e-6 and relative_error(compiled(x), expected) < 1e-6


def test_a_state_parts_shared_scales_inside_wrappers_too():
    mlp = gs.nn.GatedMLP(64, 64, format="fp8", activation_format="fp8")
    gate, up = mlp.gate_proj, mlp.up_proj
    gate.input_scale = up.input_scale = torch.tensor([0.5])
    mlp.up_proj = torch.nn.Sequential(up)
    mlp.load_state_dict(mlp.state_dict() | {"up_proj.0.input_scale": torch.tensor([0.25])})
    assert (gate.input_scale.item(), up.input_scale.item()) == (0.5, 0.25)
