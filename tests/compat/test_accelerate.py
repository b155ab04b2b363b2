"""Quantised models under Accelerate's device maps, hooks and offloading."""

import pytest
import torch

import gemmsmith as gs
from tests.support import relative_error

accelerate, transformers = pytest.importorskip("accelerate"), pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert  # noqa: E402
from tests.compat.families import in_float64, logits, tiny  # noqa: E402


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def stock_products(model):
    with torch.profiler.profile() as profile:
        logits(model)
    return sum(event.count for event in profile.key_averages() if event.key == "aten::linear")


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("hooks", ["before", "removed", "after"])
def test_a_dispatched_model_runs_on_our_kernels(hooks, format):
    model = convert(tiny(), format) if hooks == "after" else tiny()
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    if hooks == "removed":
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    convert(model, format)
    assert not stock_products(model) and type(model.model.layers[0].mlp) is gs.nn.GatedMLP
    assert relative_error(logits(model), logits(in_float64(tiny(), model))) < 1e-5
    assert model.get_memory_footprint() == convert(tiny(), format).get_memory_footprint()


@pytest.mark.parametrize(
    ("family", "format"), [("llama", "fp8_row"), ("mixtral", "int4"), ("gpt_oss", "nvfp4"), ("gpt2", "mxfp4")]
)
@pytest.mark.parametrize("way", ["cpu", "buffers too", "disk", "device map"])
def test_offloaded_weights_come_back_with_their_scales(way, family, format, tmp_path):
    model = convert(tiny(family), format)
    expected, footprint = logits(in_float64(tiny(family), model)), model.get_memory_footprint()
    name, layer = next((name, layer) for name, layer in model.named_modules() if getattr(layer, "format", None))
    if way == "disk":
        accelerate.disk_offload(model, tmp_path, "cpu")
    elif way == "device map":
        places = {name: "cpu" for name, layer in model.named_modules() if layer._parameters or layer._buffers}
        accelerate.dispatch_model(model, places | {name: "disk"}, offload_dir=tmp_path)
    else:
        accelerate.cpu_offload(model, "cpu", offload_buffers=way != "cpu")
    for _ in range(2):
        assert layer.weight.is_meta and relative_error(logits(model), expected) < 1e-5
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert layer.format == format and relative_error(logits(model), expected) < 1e-5
    assert family == "gpt2" or model.get_memory_footprint() == footprint  # Accelerate unties GPT-2's head.


def test_tied_quantised_weights_are_not_taken_for_others():
    model = torch.nn.Sequential(*(gs.nn.Linear(64, 64, format="mxfp4") for _ in range(4)))
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    expected = model(x := torch.randn(3, 64))
    assert torch.equal(accelerate.dispatch_model(model, dict.fromkeys("0123", "cpu"), force_hooks=True)(x), expected)


def test_codes_that_a_parent_s_hook_would_take_for_values_are_refused():
    model = accelerate.cpu_offload(convert(tiny(), "fp8_row"), "cpu", preload_module_classes=["LlamaDecoderLayer"])
    with pytest.raises((TypeError, ValueError), match=r"plain tensor|meta device"):
        logits(model)


def test_weights_that_are_offloaded_already_stay_plain_with_a_warning():
    model = accelerate.cpu_offload(tiny("mixtral"), "cpu")
    with pytest.warns(UserWarning, match="missed.*offloaded"):
        convert(model, "int8")
    assert relative_error(logits(model), logits(tiny("mixtral").double())) < 1e-5


@pytest.mark.parametrize("format", ["fp8_row", "mxfp4"])
def test_footprints_and_device_maps_count_stored_bytes(format):
    model = convert(tiny(dtype=torch.bfloat16, num_hidden_layers=4), format)
    stored = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert model.get_memory_footprint(return_buffers=False) == pytest.approx(stored, abs=0.01)
    limits = {"cpu": int(1.3 * stored)}
    assert set(accelerate.infer_auto_device_map(model, limits).values()) == {"cpu"}
    assert "disk" in accelerate.infer_auto_device_map(tiny(dtype=torch.bfloat16, num_hidden_layers=4), limits).values()
