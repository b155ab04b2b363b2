"""Each function stores a weight in one layout, and returns its parts with the values that they stand for.

The values come from the layout's own package. The `by_hand` ones need none, and follow the layouts' descriptions.
"""

import importlib.util
from pathlib import Path

import pytest
import torch

import gemmsmith as gs


def compressed_scheme(preset, **weights):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    settings = quantization.preset_name_to_scheme(preset, ["Linear"]).model_dump()
    return quantization.QuantizationScheme.model_validate(settings | {"weights": settings["weights"] | weights})


def compressed_settings(scheme):
    group = scheme.model_dump(mode="json")
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": group["format"]}
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def compressed(scheme, weight):
    from compressed_tensors.compressors import BaseCompressor, compress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layer, settings = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype), scheme.weights
    layer.weight.data = weight
    initialize_module_for_quantization(layer, scheme)
    rows, columns = weight.shape
    down, across = settings.block_structure or (
        rows if settings.strategy == "tensor" else 1,
        settings.group_size or columns,
    )
    padded = torch.nn.functional.pad(weight, (0, -columns % across, 0, -rows % down))
    blocks, outer = padded.unflatten(1, (-1, across)).unflatten(0, (-1, down)), None
    if settings.strategy == "tensor_group":
        outer = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale=outer)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).to(layer.weight_scale.dtype)
    layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.uniform_(0.01, 0.02)
    compress_module(layer)
    parts = {name: tensor.detach() for name, tensor in layer.state_dict().items()}
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    # It rounds to the dtype of the scales, or to bf16, which holds a code times a one-byte scale exactly.
    wide = {name: part for name, part in parts.items() if name != "weight_global_scale"}
    if parts["weight_scale"].itemsize > 1:
        wide["weight_scale"] = parts["weight_scale"].double()
    values = compressor.decompress(wide, scheme)["weight"].double()
    return parts, values if outer is None else values * (1 / outer).double()


def _file_of(package, path):
    """Loads one file of a package whose own imports need much that is not installed."""
    if not (found := importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}")
    spec = importlib.util.spec_from_file_location(f"{package}_file", Path(found.origin).parent / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _integers(weight, group, symmetric=False):
    """Returns random codes, zero points and fp16 scales, each `[K or its groups, N]`, and their values."""
    rows, columns = weight.shape
    groups = torch.arange(columns) // (group if group > 0 else columns)
    codes, zeros = torch.randint(16, (columns, rows)), torch.randint(1, 16, (int(groups[-1]) + 1, rows))
    zeros, scales = zeros.fill_(8) if symmetric else zeros, (torch.rand(zeros.shape) / 400 + 0.001).half()
    return codes, zeros, scales, groups.int(), ((codes - zeros[groups]) * scales[groups].double()).T


def _words(numbers, order=range(8)):
    eights = numbers.unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).to(torch.int32)


def awq_by_hand(weight, group=64):
    codes, zeros, scales, _, values = _integers(weight, group)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, values


def awq(weight, group=64):
    unpacker, (parts, _) = _file_of("awq", "utils/packing_utils.py"), awq_by_hand(weight, group)
    return parts, unpacker.dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].double(), 4, group).T


def gptq_by_hand(weight, group=64, offset=1, symmetric=False):
    codes, zeros, scales, groups, values = _integers(weight, group, symmetric)
    return {"qweight": _words(codes.T).T, "qzeros": _words(zeros - offset), "scales": scales, "g_idx": groups}, values


def gptq(weight, group=64):
    module = _file_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")
    _, zeros, scales, groups, values = _integers(weight, group)
    layer, plain = module.QuantLinear(4, group, *weight.shape[::-1], False), torch.nn.Linear(*weight.shape[::-1], False)
    plain.weight.data = values.float()
    layer.pack(plain, scales.T.float(), zeros.T.float(), groups)
    parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")} | {"scales": layer.scales.half()}
    layer.scales = layer.scales.double()
    return parts, layer(torch.eye(weight.shape[1], dtype=torch.float64)).T


def modelopt_nvfp4(weight):
    kind = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    tensor, scales, outer = kind.quantize(weight, 16)
    options = {"scale": scales, "double_scale": torch.ones(()), "block_sizes": {-1: 16}}
    parts = {"weight": tensor._quantized_data, "weight_scale": scales, "weight_scale_2": outer}
    exact = tensor.dequantize(torch.float32, **options).double() * outer.double()
    rounded = tensor.dequantize(torch.float32, **options | {"double_scale": outer})
    torch.testing.assert_close(rounded.double(), exact, rtol=2**-22, atol=0)
    return parts | {"input_scale": torch.tensor(0.01)}, exact


def modelopt_fp8(weight):
    tensor, scale = pytest.importorskip("modelopt.torch.quantization.qtensor").FP8QTensor.quantize(weight.float())
    parts = {"weight": tensor._quantized_data, "weight_scale": scale, "input_scale": torch.tensor(0.01)}
    return parts, tensor.dequantize(torch.float64, scale=scale.double())


def nvfp4_by_hand(weight):
    rows, columns = weight.shape
    codes, outer = torch.randint(16, weight.shape), torch.rand(()) / 100 + 0.003
    scales = (torch.rand(rows, columns // 16) + 0.5).to(torch.float8_e4m3fn)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)[codes % 8] * (1 - codes // 8 * 2)
    parts = {"weight": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales, "weight_scale_2": outer}
    return parts, values * scales.double().repeat_interleave(16, 1) * outer.double()


def fp8_by_hand(weight):
    codes, scale = torch.randn(weight.shape).to(torch.float8_e4m3fn), torch.rand(()) / 50 + 0.01
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.01)}, codes.double() * scale.double()


def fp8_blocks_by_hand(weight, dtype=torch.float32):
    codes = torch.randn(weight.shape).to(torch.float8_e4m3fn)
    scales = (torch.rand(gs.quantize(weight, "fp8_block").scales.shape) / 50 + 0.005).to(dtype)
    spread = torch.kron(scales.double(), torch.ones(128, 128))[: len(codes), : codes.shape[1]]
    return {"weight": codes, "weight_scale_inv": scales}, codes.double() * spread
