"""`quantize` and `QuantizedTensor`, against ml_dtypes and against each other."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith import QuantizedTensor
from gemmsmith.formats import codec
from gemmsmith.formats.table import FORMATS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOAT_FORMATS = ["fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4"]  # test_weight_formats.py has the rest.
VARIANTS = [*((name, None) for name in FLOAT_FORMATS), ("fp8_group", E5M2), ("mxfp8", E5M2)]


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


def assert_same_parts(a, b):
    assert (a.format, a.shape, a.scales.shape, a.scales.dtype) == (b.format, b.shape, b.scales.shape, b.scales.dtype)
    assert torch.equal(bits(a.codes), bits(b.codes))
    assert torch.equal(bits(a.scales), bits(b.scales))


def awkward(*shape, dtype=torch.bfloat16):
    """Rows of very different sizes, with zeros, ties, subnormals, NaN and infinity among them."""
    values = torch.randn(shape) * 2.0 ** torch.randint(-12, 12, (*shape[:-1], 1))
    values[..., 1, :], values[..., 2, :] = 0, torch.arange(shape[-1]) % 49 / 4 - 6
    values[..., 3, :] *= torch.finfo(dtype).tiny / 2**8
    values[..., 4, 5], values[..., 5, -1], values[..., 6, 0] = torch.nan, -torch.inf, -0.0
    return values.to(dtype)


@pytest.mark.parametrize(("format", "dtype"), [*VARIANTS, ("int8", None)])
def test_the_kernel_gives_the_references_bits(kernels, format, dtype):
    sizes = [((2, 130, 288), torch.bfloat16), ((9, 96 if format == "mxfp4" else 131), torch.float32)]
    if kernels.device == "cuda":
        sizes += [((2100, 1024), torch.float16), ((7, 40000 // 32 * 32), torch.bfloat16)]
    for shape, given in sizes:
        values = awkward(*shape, dtype=given)
        result = gs.quantize(values.to(kernels.device), format, dtype=dtype)
        codes, scales = codec.quantized(values, FORMATS[format], dtype or FORMATS[format].code_dtypes[0])
        assert torch.equal(bits(result._scales), bits(scales))
        assert torch.equal(bits(result._codes), bits(codes))


@pytest.mark.parametrize(("format", "dtype"), VARIANTS)
def test_every_code_is_that_of_ml_dtypes(format, dtype):
    ml = pytest.importorskip("ml_dtypes")
    kind = ml.float4_e2m1fn if format == "mxfp4" else ml.float8_e5m2 if dtype == E5M2 else ml.float8_e4m3fn
    values = awkward(256, 256).float().nan_to_num(0, 0, 0)
    result, limit = gs.quantize(values, format, dtype=dtype), float(ml.finfo(kind).max)
    scales = result.scales.numpy()
    scales = scales.view(ml.float8_e8m0fnu).astype(np.float32) if "mx" in format else scales
    scales = np.kron(scales, np.ones((256 // scales.shape[0], 256 // scales.shape[1]), np.float32))
    expected = np.clip(values.numpy() / scales, -limit, limit).astype(kind)
    codes = result.codes.view(torch.uint8).numpy()
    codes = np.stack([codes & 15, codes >> 4], -1).reshape(256, 256) if format == "mxfp4" else codes
    assert np.array_equal(codes, expected.view(np.uint8))
    assert np.array_equal(result.dequantize(torch.float64).numpy(), expected.astype(np.float64) * scales)


def test_the_rules_for_scales():
    values = torch.zeros(4, 32)
    values[:, 0] = torch.tensor([7.9, 448.0, 449.0, 0.0])
    assert gs.quantize(values, "mxfp4").scales.flatten().tolist() == [127, 133, 133, 0]  # Down, and 7.9 saturates.
    assert gs.quantize(values, "mxfp8").scales.flatten().tolist() == [122, 127, 128, 0]  # Up.
    assert torch.equal(gs.quantize(values, "fp8_row").scales[:3, 0], values[:3, 0] / 448)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_nothing_is_made_finite(format):
    values = awkward(8, 128)
    result = gs.quantize(values, format).dequantize()
    assert not result[1].any() and not result[~values.isfinite()].isfinite().any()
    assert result[[0, 1, 2, 3, 6, 7]].isfinite().all()


def test_every_e2m1_code_under_every_scale():
    codes = torch.arange(256, dtype=torch.uint8).expand(256, -1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].expand(-1, 16)
    tensor = QuantizedTensor.from_parts(codes, scales, "mxfp4")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    values = torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    expected = values * 2.0 ** (torch.arange(256, dtype=torch.float64)[:, None] - 127)
    expected[255] = torch.nan
    torch.testing.assert_close(tensor.dequantize(torch.float64), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(tensor.codes, codes) and torch.equal(tensor.scales, scales)


@pytest.mark.parametrize(
    ("format", "codes", "scales", "dtype"),
    [
        ("mxfp4", (2, 8, 90, 16), (2, 8, 90), torch.uint8),  # gpt-oss
        ("fp8_block", (200, 300), (2, 3), torch.bfloat16),  # Qwen
        ("fp8_block", (200, 300), (2, 3), torch.uint8),  # E8M0
        ("fp8_group", (5, 300), (5, 3), torch.float32),
        ("int8", (5, 300), (5, 1), torch.float16),
        ("fp8_row", (5, 300), (5,), torch.float32),
        ("fp8", (5, 300), (), torch.float32),
    ],
)
def test_a_checkpoint_comes_back_as_it_was(format, codes, scales, dtype):
    codes = torch.randint(0, 120, codes, dtype=torch.uint8).view(FORMATS[format].code_dtypes[0])
    scales = (torch.rand(scales) * 200).to(dtype)
    before = codes.clone(), scales.clone()
    tensor = QuantizedTensor.from_parts(codes, scales, format)
    assert torch.equal(bits(tensor.codes), bits(before[0])) and torch.equal(bits(codes), bits(before[0]))
    torch.testing.assert_close(tensor.scales, before[1], rtol=0, atol=0)


@pytest.mark.parametrize("format", FLOAT_FORMATS)
def test_saving(format, tmp_path):
    tensor = gs.quantize(torch.randn(2, 130, 160), format)
    torch.save({"plain": tensor, "turned": tensor.mT}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same_parts(loaded["plain"], tensor)
    assert_same_parts(loaded["turned"], tensor.mT)
    assert_same_parts(copy.deepcopy(tensor), tensor)
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"codes": tensor.codes, "scales": tensor.scales}, tmp_path / "file")
    assert_same_parts(QuantizedTensor.from_parts(**safetensors.load_file(tmp_path / "file"), format=format), tensor)


def test_a_file_of_the_first_version_opens():
    loaded = torch.load(Path(__file__).with_name("version_1.pt"), weights_only=True)
    for format in FLOAT_FORMATS:
        assert torch.equal(loaded[format].dequantize(), loaded[f"{format} values"])


@pytest.mark.parametrize("format", FORMATS)
def test_slicing_and_joining_never_requantise(format):
    tensor = gs.quantize(torch.randn(3, 300, width := 384 if format == "int4" else 288), format)
    values = tensor.dequantize()
    assert torch.equal(tensor.mT.dequantize(), values.mT)
    assert torch.equal(tensor[1].T.narrow(1, 128, 172).dequantize(), values[1].T[:, 128:])
    assert torch.equal(tensor[torch.tensor([2, 0])].narrow(-1, 128, 128).dequantize(), values[[2, 0], :, 128:256])
    assert torch.equal(
        QuantizedTensor.cat([tensor[0][:256], tensor[2]]).dequantize(), torch.cat([values[0, :256], values[2]])
    )
    assert_same_parts(QuantizedTensor.stack(list(tensor)), tensor)
    view, other = tensor[1], gs.quantize(torch.randn(300, width), format)
    view.copy_(other)
    assert torch.equal(tensor.dequantize()[1], other.dequantize())
    assert tensor.to("meta").shape == tensor.shape and tensor.to("cpu") is tensor


def test_a_tensor_of_no_dimensions_picks_a_view():
    experts, new = gs.quantize(torch.randn(3, 8, 128), "fp8_group"), gs.quantize(100 * torch.randn(8, 128), "fp8_group")
    experts[torch.tensor(1)].copy_(new)
    assert_same_parts(experts[1], new)


@pytest.mark.parametrize("format", ["fp8", "fp8_row"])
def test_a_shard_keeps_the_scales_that_it_shares(format):
    old, new = (gs.quantize(size * torch.randn(8, 8), format) for size in (1, 100))
    before = copy.deepcopy(old)
    with pytest.raises(ValueError, match="shares its own with codes outside"):
        old.narrow(1, 0, 4).copy_(gs.quantize(torch.randn(8, 4), format))
    assert_same_parts(old, before)
    old.narrow(1, 0, 4).copy_(new.narrow(1, 0, 4))
    old.T.narrow(0, 4, 4).copy_(copy.deepcopy(new.T.narrow(0, 4, 4)))
    assert_same_parts(old, new)


def test_a_copy_rounds_no_scale():
    codes = torch.randn(256, 128).to(E4M3)
    narrow, tensor = (QuantizedTensor.from_parts(codes, torch.ones(2, 1).bfloat16(), "fp8_block") for _ in range(2))
    sibling, new = tensor.T, gs.quantize(torch.randn(128, 128), "fp8_block")
    tensor[:128].copy_(new)
    assert tensor.scales[0, 0] == sibling.scales[0, 0] == new.scales != new.scales.bfloat16().float()
    tensor[128:].copy_(narrow[128:])
    assert tensor.scales[0, 0] == new.scales
    assert_same_parts(tensor.copy_(narrow), narrow)


def test_a_part_of_joined_matrices_reloads():
    q, k = (gs.quantize(size * torch.randn(4, 8), "fp8") for size in (1, 100))
    joined = QuantizedTensor.cat([q, q])
    joined[4:].copy_(k)
    assert_same_parts(joined, QuantizedTensor.cat([q, k]))


def test_it_compiles():
    compiled = torch.compile(gs.quantize, fullgraph=True, dynamic=True, backend="aot_eager")
    for format in ("fp8_group", "mxfp4"):
        assert_same_parts(compiled(values := torch.randn(5, 160), format), gs.quantize(values, format))


BLOCKS, ROWS = (gs.quantize(torch.ones(200, 256), format) for format in ("fp8_block", "fp8_row"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.quantize(torch.ones(4, 32), "int3"), ValueError, "format='int3' is unknown; use one of 'fp8'"),
        (lambda: gs.quantize(torch.ones(32), "fp8"), ValueError, "two dimensions"),
        (lambda: gs.quantize(torch.ones(4, 48), "mxfp4"), ValueError, "multiple of 32"),
        (lambda: gs.quantize(torch.ones(4, 32).int(), "fp8"), TypeError, "tensor is torch.int32"),
        (lambda: gs.quantize(torch.ones(4, 32), "mxfp4", dtype=E5M2), TypeError, "dtype is"),
        (
            lambda: QuantizedTensor.from_parts(BLOCKS.codes, torch.ones(2, 1), "fp8_block"),
            ValueError,
            r"needs \(2, 2\)",
        ),
        (
            lambda: QuantizedTensor.from_parts(BLOCKS.codes, BLOCKS.scales, "mxfp8"),
            TypeError,
            "scales is torch.float32",
        ),
        (lambda: QuantizedTensor.from_parts(torch.ones(4, 4), torch.ones(()), "fp8"), TypeError, "codes is"),
        (lambda: BLOCKS.narrow(0, 64, 64), ValueError, "cut a block"),
        (lambda: BLOCKS.narrow(0, 128, 128), ValueError, "within the size"),
        (lambda: QuantizedTensor.cat([BLOCKS, BLOCKS]), ValueError, r"tensors\[0\] ends inside a block"),
        (lambda: QuantizedTensor.cat([ROWS, ROWS], 1), ValueError, "inside a block"),
        (lambda: QuantizedTensor.cat([ROWS.narrow(1, 0, 0), ROWS], 1), ValueError, "inside a block"),
        (lambda: QuantizedTensor.stack([BLOCKS, ROWS]), ValueError, r"tensors\[1\] has fp8_row"),
        (lambda: BLOCKS.copy_(BLOCKS[:128]), ValueError, "other has shape"),
        (lambda: QuantizedTensor.stack([ROWS, ROWS]).T, ValueError, "use .mT"),
        (lambda: BLOCKS @ torch.ones(256, 2).int(), TypeError, "torch.int32"),
        (lambda: copy.copy(BLOCKS).__setstate__({"version": 2}), ValueError, "upgrade"),
    ],
)
def test_bad_input_says_what_was_expected(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_last_row_of_mx_scales_ends_on_a_whole_word(backend):
    x = backend.integers(5, 96)
    made = gs.quantize(x, "mxfp4")
    loaded = gs.QuantizedTensor.from_parts(made.codes, made.scales, "mxfp4")
    for tensor in (made, loaded, gs.linear(x, backend.integers(96, 96), out_dtype="mxfp4")):
        assert tensor._scales.untyped_storage().nbytes() == 5 * 4
