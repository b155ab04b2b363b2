"""int4, int8 and nvfp4 as tensors, against decoders that are written out here."""

import copy
import io
import pickle

import pytest
import torch

import gemmsmith as gs
from gemmsmith import QuantizedTensor
from gemmsmith.api.quantize import dequantize
from gemmsmith.formats.table import FORMATS, multiply_as_codes
from tests.formats.test_quantize import awkward, bits
from tests.support import assert_same, no_launch, relative_error

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
PARTS = ("codes", "scales", "zeros", "global_scale")


def checkpoint(format, shape, group=128, dtype=torch.bfloat16, zeros=False, outer=()):
    """Returns the arguments of `from_parts`. `outer` is the shape of nvfp4's global scale."""
    *rows, columns = shape
    if format == "int8":
        return {"codes": torch.randint(-128, 128, shape).to(torch.int8), "scales": torch.randn(*rows, 1).to(dtype)}
    parts = {"codes": torch.randint(256, (*rows, columns // 2)).to(torch.uint8)}
    if format == "nvfp4":
        scales = torch.randint(127, (*rows, columns // 16)).to(torch.uint8).view(torch.float8_e4m3fn)
        return parts | {"scales": scales, "global_scale": torch.rand(outer) + 0.1}
    parts["scales"] = torch.randn(*rows, columns // group).to(dtype)
    return parts | ({"zeros": torch.randint(17, parts["scales"].shape).to(torch.uint8)} if zeros else {})


def decoded(format, codes, scales, zeros=None, global_scale=None):
    if format == "int8":
        return codes.double() * scales.double()
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    group = nibbles.shape[-1] // scales.shape[-1]
    factors = scales.double().repeat_interleave(group, -1)
    if format == "int4":
        return (nibbles - (8 if zeros is None else zeros.long().repeat_interleave(group, -1))) * factors
    outer = global_scale.reshape(*global_scale.shape, *[1] * (codes.ndim - global_scale.ndim))
    return E2M1[nibbles] * factors * outer


def assert_same_tensor(a, b):
    assert (a.format, a.shape) == (b.format, b.shape)
    for name in PARTS:
        first, second = getattr(a, name), getattr(b, name)
        assert first is second is None or (first.dtype == second.dtype and torch.equal(bits(first), bits(second)))


KINDS = [
    ("int4", {}),
    ("int4", {"group": 32, "dtype": torch.float16, "zeros": True}),
    ("int4", {"group": 64, "dtype": torch.float32, "zeros": True}),
    ("int4", {"group": 256, "dtype": torch.float32}),
    ("int8", {}),
    ("nvfp4", {"outer": (3,)}),
    ("nvfp4", {"outer": (3, 10, 1)}),
]
kinds = pytest.mark.parametrize(("format", "options"), KINDS, ids=str)


@kinds
def test_a_checkpoint_has_its_values_and_comes_back_as_it_was(format, options):
    parts = checkpoint(format, (3, 10, 256), **options)
    tensor = QuantizedTensor.from_parts(format=format, **parts)
    assert tensor.format == format and torch.equal(tensor.dequantize(torch.float64), decoded(format, **parts))
    for name in PARTS:
        given, held = parts.get(name), getattr(tensor, name)
        assert given is held is None or (given.shape == held.shape and torch.equal(bits(given), bits(held)))


@kinds
def test_views_copies_and_files_keep_every_part(format, options):
    tensor, other = (
        QuantizedTensor.from_parts(format=format, **checkpoint(format, (3, 10, 256), **options)) for _ in range(2)
    )
    values = tensor.dequantize()
    assert torch.equal(tensor[1].T.narrow(1, 3, 5).dequantize(), values[1].T[:, 3:8])
    assert torch.equal(tensor[torch.tensor([2, 0])].narrow(-1, 128, 128).dequantize(), values[[2, 0], :, 128:])
    assert torch.equal(QuantizedTensor.cat([tensor[0], tensor[2]]).dequantize(), torch.cat([values[0], values[2]]))
    assert_same_tensor(QuantizedTensor.stack(list(tensor)), tensor)
    torch.save(tensor.mT, file := io.BytesIO())
    assert_same_tensor(torch.load(io.BytesIO(file.getvalue()), weights_only=True), tensor.mT)
    assert_same_tensor(pickle.loads(pickle.dumps(tensor)), tensor)
    assert_same_tensor(copy.deepcopy(tensor).copy_(other), other)
    assert torch.equal(tensor.dequantize(), values) and tensor.to("meta").shape == tensor.shape


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 128, 384])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_int4_is_within_half_a_step(dtype, group, symmetric):
    values = awkward(16, 384, dtype=dtype).nan_to_num(0, 0, 0)
    result = gs.quantize(values, "int4", group_size=group, symmetric=symmetric)
    assert (result.scales.shape, result.scales.dtype, result.zeros is None) == ((16, 384 // group), dtype, symmetric)
    steps = result.scales.double().repeat_interleave(group, -1)
    assert ((result.dequantize(torch.float64) - values).abs() <= 0.50001 * steps).all()
    blocks = values[7:].double().unflatten(-1, (-1, group))
    spans = 2 * blocks.abs().amax(-1) if symmetric else blocks.amax(-1) - blocks.amin(-1)
    torch.testing.assert_close(result.scales[7:].double(), spans / 15, rtol=2**-7, atol=2**-24)


def test_int8_and_nvfp4_round_to_nearest():
    values = torch.randn(64, 256)
    result = gs.quantize(values, "int8")
    assert torch.equal(result.scales, values.abs().amax(1, keepdim=True) / 127)
    assert torch.equal(result.codes, (values / result.scales).round().to(torch.int8))
    result = gs.quantize(values, "nvfp4")
    assert result.scales.float().max() == 448 and result.global_scale.shape == (1, 1)
    candidates = E2M1 * (result.scales.double() * result.global_scale).repeat_interleave(16, -1)[..., None]
    nearest = (candidates - values[..., None]).abs().amin(-1)
    torch.testing.assert_close((result.dequantize(torch.float64) - values).abs(), nearest, rtol=0, atol=1e-6)
    assert relative_error(result.dequantize(), values.double()) < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, no_launch(torch.float64)])
@pytest.mark.parametrize(
    ("format", "options"), [*KINDS, *((name, None) for name in ("fp8", "fp8_block", "mxfp8", "mxfp4"))], ids=str
)
def test_the_kernel_dequantises_to_the_references_bits(kernels, format, options, dtype):
    if options is None:
        tensor = gs.quantize(awkward(3, 131, 288 if format == "mxfp4" else 291), format)
    else:
        tensor = QuantizedTensor.from_parts(format=format, **checkpoint(format, (3, 10, 256), **options))
    for cut in (slice(None), slice(128, 256)):
        result = dequantize(tensor.to(kernels.device)[..., cut], dtype)
        assert_same(result.cpu(), tensor[..., cut].dequantize(dtype))


def test_dequantising_is_one_kernel(idle_gpu):
    dequantize(gs.quantize(torch.randn(3, 64, 256), "nvfp4").to("meta"), torch.bfloat16)
    assert [source.name for source in idle_gpu.needed] == ["gemmsmith_dequantize_nvfp4_to_bf16"]


@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_it_compiles_and_exports(format):
    x, weight = torch.randn(5, 256), torch.randn(16, 256)
    compiled = torch.compile(lambda x, w: x @ gs.quantize(w, format).T, fullgraph=True, backend="aot_eager")
    layer = gs.nn.Linear(256, 16, bias=False)
    layer.weight = gs.quantize(weight, format)
    assert torch.equal(compiled(x, weight), layer(x))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


ONES, CODES = torch.ones(4, 256), torch.zeros(4, 128, dtype=torch.uint8)
INT4, NVFP4 = (gs.quantize(ONES, format) for format in ("int4", "nvfp4"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.quantize(ONES, "int4", group_size=16), ValueError, "group_size=16 must be 32, 64, 128 or"),
        (lambda: gs.quantize(ONES, "int4", group_size=32.0), TypeError, "group_size must be an integer"),
        (lambda: gs.quantize(ONES[:, :96], "int4"), ValueError, "multiple of 128"),
        (lambda: gs.quantize(ONES[:, :48], "nvfp4"), ValueError, "multiple of 32"),
        (lambda: gs.quantize(ONES, "int8", group_size=32), ValueError, "group_size is for 'int4'"),
        (lambda: gs.quantize(ONES, "mxfp4", symmetric=False), ValueError, "symmetric=False is for 'int4'"),
        (lambda: gs.quantize(ONES, "int4", symmetric=0), TypeError, "symmetric must be"),
        (lambda: QuantizedTensor.from_parts(CODES, ONES[:, :3], "int4"), ValueError, "scales has shape"),
        (lambda: QuantizedTensor.from_parts(CODES, ONES[:, :2], "int4", zeros=CODES), ValueError, "zeros has shape"),
        (lambda: QuantizedTensor.from_parts(CODES, ONES[:, :2], "int4", zeros=ONES[:, :2]), TypeError, "zeros is"),
        (lambda: QuantizedTensor.from_parts(CODES, ONES[:, :2], "int4", zeros=CODES[:, :2] + 17), ValueError, "to 16"),
        (lambda: QuantizedTensor.from_parts(CODES, CODES[:, :8], "mxfp4", zeros=CODES), ValueError, "zeros is for"),
        (
            lambda: QuantizedTensor.from_parts(CODES, NVFP4.scales, "nvfp4", global_scale=ONES[0, :3]),
            ValueError,
            "global_scale has shape",
        ),
        (lambda: NVFP4.narrow(1, 16, 32), ValueError, "cut a block"),
        (lambda: QuantizedTensor.cat([NVFP4, NVFP4], 1), ValueError, "inside a block"),
        (lambda: INT4.copy_(gs.quantize(ONES, "int4", symmetric=False)), ValueError, "zero points"),
        (lambda: ONES[:, :4] @ INT4, ValueError, "do not run along K"),
    ],
)
def test_bad_input_says_what_was_expected(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_fp8_in_blocks_shorter_than_a_round_is_not_multiplied_as_codes():
    group = FORMATS["fp8_group"]
    shorter = group._replace(scales=group.scales._replace(block=(1, 32)))
    assert multiply_as_codes(group, group, 256) and not multiply_as_codes(shorter, group, 256)
