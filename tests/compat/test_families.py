"""Each family through `convert`, plain and quantised, against the stock model in float64."""

import copy
import io
import warnings

import pytest
import torch

import gemmsmith as gs
from gemmsmith.formats.table import FORMATS
from tests.support import relative_error

transformers = pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert  # noqa: E402
from tests.compat.families import FAMILIES, IDS, in_float64, logits, tiny  # noqa: E402

SPECIAL = ["gpt2", "falcon", "phi3", "llama4_text", "nemotron_h", "gpt_oss"]


@pytest.mark.parametrize(("family", "format"), list(zip(FAMILIES, [*FORMATS] * 9, strict=False)))
@torch.no_grad()
def test_a_family_has_the_logits_of_its_weights(family, format):
    stock = tiny(family)
    ours = convert(copy.deepcopy(stock))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert relative_error(logits(ours), logits(stock.double()).double()) < 1e-5
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missed")
        convert(ours, format)
    assert sum(isinstance(weight, gs.QuantizedTensor) for weight in ours.parameters()) >= 2
    assert relative_error(logits(ours), logits(in_float64(stock, ours)).double()) < 1e-5


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("family", SPECIAL)
def test_a_special_layer_passes_gradients_and_survives_a_pickle_and_a_state_dict(family, format):
    ours = convert(tiny(family), format)
    stock = in_float64(tiny(family), ours)
    for model in (ours, stock):
        logits(model).square().mean().backward()
    assert relative_error(*(model.get_input_embeddings().weight.grad for model in (ours, stock))) < 1e-4
    torch.save(ours, file := io.BytesIO())
    assert torch.equal(logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), logits(ours))
    other = convert(tiny(family, initializer_range=0.3), format)
    other.load_state_dict(ours.state_dict())
    assert torch.equal(logits(other), logits(ours))


@pytest.mark.parametrize("family", SPECIAL)
@torch.no_grad()
def test_a_special_layer_quantises_its_inputs_when_asked(family):
    plain, both = convert(tiny(family), "fp8_row"), convert(tiny(family), "fp8_row", "fp8_row")
    for name, layer in both.named_modules():
        if getattr(layer, "format", None):  # Each layer alone must change the result.
            plain.get_submodule(name).activation_format = layer.activation_format
            changed = logits(plain)
            plain.get_submodule(name).activation_format = None
            assert 1e-5 < relative_error(changed, logits(plain).double()) < 0.3, name


@torch.no_grad()
def test_llama_4_s_experts_still_take_the_model_s_own_call():
    ours = convert(tiny("llama4_text"), "mxfp4")
    first, second = (
        model.model.layers[0].feed_forward.experts for model in (ours, in_float64(tiny("llama4_text"), ours))
    )
    rows = torch.randn(4 * 3, 64)
    assert relative_error(first(rows), second(rows.double())) < 1e-5


@pytest.mark.parametrize(("format", "activation_format"), [(None, None), ("fp8_block", None), ("fp8_row", "fp8_row")])
def test_a_joined_gate_is_one_kernel_with_its_product(format, activation_format):
    mlp = convert(tiny("phi3", torch.bfloat16), format, activation_format).model.layers[0].mlp
    plans = gs.explain(gs.fuse(lambda x: mlp(x)), torch.ones(5, 64, dtype=torch.bfloat16), gpu="h100").plans
    assert len(plans) == 2


@pytest.mark.parametrize(
    ("family", "format"),
    [("llama", "int4"), ("gpt_oss", "mxfp4"), ("gpt_oss", None)]
    + [pytest.param(family, "nvfp4", marks=pytest.mark.every_case) for family in ("gpt2", "phi3", "mixtral", "falcon")],
)
def test_generate_with_a_static_cache_compiles_with_no_graph_break(family, format):
    model, graphs = convert(tiny(family), format), []
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(IDS, **options)
    torch.compiler.reset()
    compiling = transformers.CompileConfig(True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    compiling._compile_all_devices = True
    assert torch.equal(model.generate(IDS, compile_config=compiling, **options), expected) and graphs
