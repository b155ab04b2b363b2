"""TransformerEngine's own classes on our functions, against float64. These run only where it is installed."""

import pytest
import torch
import torch.nn.functional as F

from gemmsmith.compat.transformer_engine import general_gemm, install, uninstall
from tests.support import relative_error

te = pytest.importorskip("transformer_engine.pytorch")
recipes = pytest.importorskip("transformer_engine.common.recipe")

BF16, DEVICE = torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = [None, "DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling"]
SPLITS = [128, 0, 256]


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    for name in ("generic_gemm", "te_general_grouped_gemm"):  # Its own products must not run.
        monkeypatch.setattr(f"transformer_engine_torch.{name}", None)
    install()
    yield
    uninstall()


def normed(x, weights):
    return F.layer_norm(x, x.shape[-1:], weights["layer_norm_weight"], weights["layer_norm_bias"])


def mlp(x, weights):
    hidden = F.gelu(F.linear(normed(x, weights), weights["fc1_weight"], weights["fc1_bias"]), approximate="tanh")
    return F.linear(hidden, weights["fc2_weight"], weights["fc2_bias"])


def experts(x, weights):
    parts = enumerate(x.split(SPLITS))
    return torch.cat([F.linear(rows, weights[f"weight{at}"], weights[f"bias{at}"]) for at, rows in parts])


MODULES = {
    "Linear": lambda x, weights: F.linear(x, weights["weight"], weights["bias"]),
    "LayerNormLinear": lambda x, weights: F.linear(normed(x, weights), weights["weight"], weights["bias"]),
    "LayerNormMLP": mlp,
    "GroupedLinear": experts,
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_a_step(name, recipe):
    if recipe == "MXFP8BlockScaling" and not te.is_mxfp8_available():
        pytest.skip("TransformerEngine has no MXFP8 on this GPU")
    is_grouped = name == "GroupedLinear"
    module = getattr(te, name)(*[len(SPLITS)] * is_grouped, 256, 384, params_dtype=BF16, device=DEVICE)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=1 / 16 if parameter.ndim == 2 else 1)
    x = torch.randn((384, 256) if is_grouped else (96, 4, 256), dtype=BF16, device=DEVICE, requires_grad=True)
    with te.autocast(enabled=bool(recipe), recipe=recipe and getattr(recipes, recipe)()):
        y = module(x, *[SPLITS] * is_grouped)
    y.backward(gradient := torch.randn_like(y))

    inputs = {"x": x, **dict(module.named_parameters())}
    wide = {key: tensor.detach().double().requires_grad_() for key, tensor in inputs.items()}
    (expected := MODULES[name](wide["x"], wide)).backward(gradient.double())
    tolerance = 0.15 if recipe else 0.01  # The MLP rounds gradients to E5M2 twice, and four other tensors to E4M3.
    assert relative_error(y, expected) < tolerance
    for key, tensor in inputs.items():
        assert (tensor.grad - wide[key].grad).norm() <= tolerance * wide[key].grad.norm(), key


def blockwise(dimensions, **usage):
    usage = {"rowwise": True, "columnwise": True} | usage
    return te.Float8BlockQuantizer(te.DType.kFloat8E4M3, block_scaling_dim=dimensions, **usage)


@pytest.mark.parametrize("rowwise", [True, False])
@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_blockwise_tensor_has_the_values_of_its_own_dequantize(dimensions, rowwise):
    tensor = blockwise(dimensions, rowwise=rowwise, columnwise=not rowwise)(torch.randn(400, 272, device=DEVICE))
    eye = torch.eye(272 if rowwise else 400, dtype=BF16, device=DEVICE)
    values = general_gemm(tensor, eye, torch.float32, "TN" if rowwise else "NN")[0]
    torch.testing.assert_close(values.T if rowwise else values, tensor.dequantize(), rtol=1e-6, atol=0)


def test_its_quantizer_makes_or_fills_a_result():
    weight, x = (torch.randn(rows, 256, dtype=BF16, device=DEVICE) for rows in (128, 64))
    expected, quantizer = x.double() @ weight.double().T, blockwise(1)
    result = general_gemm(weight, x, te.DType.kBFloat16, quantizer)[0]
    assert relative_error(result.dequantize(), expected) < 0.04
    assert general_gemm(weight, -x, out=result)[0] is result
    assert relative_error(result.dequantize(), -expected) < 0.04
