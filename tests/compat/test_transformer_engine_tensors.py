"""TransformerEngine's quantised tensors, quantisers and enums, as operands and as results."""

from types import SimpleNamespace

import pytest
import torch

import gemmsmith as gs
from gemmsmith.compat import transformer_engine as te
from gemmsmith.compat.transformer_engine import general_gemm, general_grouped_gemm
from tests.compat import stand_ins
from tests.compat.launches import launches_of
from tests.compat.stand_ins import E5M2, RECIPES, DebugQuantizer, DType, Quantizer, exact_product, stored
from tests.support import Backend, assert_guards_intact, assert_same, meta

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = Backend("reference", "cpu")
LAYOUTS = ("TN", "NN", "NT")


def operands(backend, recipe, layout, tokens=(5, 30), inputs=288, outputs=160):
    """A and B as a layer has them. Beside 2D weights, activations are 1D. Gradients are E5M2."""
    rows = "1d" if recipe == "2d" else recipe
    weight, x = stored(backend.integers(outputs, inputs), recipe), stored(backend.integers(*tokens, inputs), rows)
    dy = stored(backend.integers(*tokens, outputs), rows, E5M2)
    return {"TN": (weight, x), "NN": (weight, dy), "NT": (x, dy)}[layout]


def assert_exact(backend, a, b, layout):
    expected = exact_product(a, b, layout)
    out = backend.poisoned(expected.flatten(0, -2).shape).unflatten(0, expected.shape[:-1])
    general_gemm(a, b, layout=layout, out=out)
    assert_same(out, expected)
    assert_guards_intact(out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_is_exact_in_each_layout(backend, recipe, layout):
    assert_exact(backend, *operands(backend, recipe, layout, (5, 32) if layout == "NT" else (5, 30)), layout)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tokens", [(0,), (7,)])
def test_a_weight_gradient_takes_any_count_of_tokens(recipe, tokens):
    x, dy = operands(CPU, recipe, "NT", tokens)
    if tokens == (0,) and recipe == "per_tensor":
        x._scale_inv.fill_(torch.nan)
    assert_exact(CPU, x, dy, "NT")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lacks", ["data", "transpose", "a valid transpose"])
def test_either_form_serves_with_one_scale(native, layout, lacks):
    a, b = operands(native, "per_tensor", layout)
    for operand in (a, b):
        if lacks == "a valid transpose":
            operand._transpose, operand._transpose_invalid = torch.zeros_like(operand._transpose), True
        else:
            setattr(operand, f"_{lacks}", None)
    assert_exact(native, a, b, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hybrid_and_debug_tensors_give_the_form_that_the_layout_needs(native, layout):
    a, b = operands(native, "2d", layout)
    other_a, other_b = (stored(native.integers(*one.size()), "per_tensor") for one in (a, b))
    hybrid = stand_ins.HybridQuantizedTensorStorage(rowwise_sub_storage=a, columnwise_sub_storage=other_a)
    plain = native.integers(*b.size())
    inner = stand_ins.HybridQuantizedTensorStorage(rowwise_sub_storage=None, columnwise_sub_storage=other_b)
    debug = stand_ins.DebugQuantizedTensor(rowwise_gemm_tensor=plain, columnwise_gemm_tensor=inner)
    expected = exact_product(a if layout == "TN" else other_a, other_b if layout == "NT" else plain, layout)
    assert_same(general_gemm(hybrid, debug, FP32, layout)[0], expected)


def test_a_tensor_is_read_afresh_at_every_call():
    weight, x = operands(CPU, "2d", "TN")
    general_gemm(weight, x)
    vars(weight).update(vars(operands(CPU, "2d", "TN")[0]))
    assert_exact(CPU, weight, x, "TN")


def test_the_result_has_the_nominal_dtype_by_default():
    weight, x, bias = stored(CPU.integers(8, 32), "mx", nominal=FP16), CPU.integers(4, 32), CPU.integers(8, dtype=FP16)
    for b, dtype in ((stored(x, "mx", nominal=FP16), FP16), (stored(x, "mx"), FP32), (x, BF16)):
        result = general_gemm(weight, b, bias=bias)[0]
        assert result.dtype == dtype
        assert_same(result, exact_product(weight, b) + bias)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", ["per_tensor", "1d", "2d"])
def test_a_call_launches_only_the_fp8_product(idle_gpu, monkeypatch, recipe, layout):
    a, b = operands(CPU, recipe, layout, (2, 128), 384, 640)
    (plan,), others = launches_of(lambda: general_gemm(a, b, out_dtype=BF16, layout=layout), monkeypatch)
    assert others == [] and plan.schedule.load == "tma"
    assert {operand.layout.dtype for operand in plan.problem.operands} <= {stand_ins.E4M3, E5M2}


def test_blockwise_tensors_have_the_plan_of_our_own(idle_gpu, monkeypatch):
    weight, x = operands(CPU, "2d", "TN", (256,), 512, 256)
    ours = gs.quantize(meta(256, 512), "fp8_group"), gs.quantize(meta(256, 512), "fp8_block")
    (own,) = gs.explain(gs.linear, *ours, gpu="h100").plans
    (plan,), _ = launches_of(lambda: general_gemm(weight, x), monkeypatch)
    assert (plan.problem, plan.schedule) == (own.problem, own.schedule)


@pytest.mark.parametrize(("recipe", "layout", "copies"), [("mx", "TN", 0), ("swizzled", "TN", 2), ("mx", "NN", 2)])
def test_mx_tensors_are_copied_only_to_reorder_their_bytes(idle_gpu, monkeypatch, recipe, layout, copies):
    a, b = operands(CPU, recipe, layout, (256,), 256, 256)
    (plan,), others = launches_of(lambda: general_gemm(a, b, layout=layout), monkeypatch)
    assert others.count("copy_") == copies and set(others) <= {"copy_", "clone", "contiguous"}
    assert all(operand.format for operand in plan.problem.operands)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_the_bias_gradient_of_a_quantised_tensor_is_exact(native, recipe, layout):
    a, dy = operands(native, recipe, layout, (5, 32))
    _, bias_grad, _, _ = general_gemm(a, dy, FP32, layout, grad=True, bias=native.integers(160))
    assert bias_grad.is_contiguous()
    assert_same(bias_grad, dy.values[layout != "NT"].sum((0, 1)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", ["per_tensor", "2d", "swizzled"])
def test_groups_may_be_its_tensors(native, recipe, layout):
    a, b = zip(*(operands(native, recipe, layout, (count,)) for count in (32, 0, 160)), strict=True)
    expected = [exact_product(*pair, layout) for pair in zip(a, b, strict=True)]
    outs = [native.poisoned(one.shape) for one in expected]
    general_grouped_gemm(a, b, outs, [None] * 3, BF16, layout, [32, 0, 160], D_dtype=DType.kFloat32)
    for out, values in zip(outs, expected, strict=True):
        assert_same(out, values)
        assert_guards_intact(out)


def test_a_product_of_its_tensors_compiles_whole():
    weight, x = operands(CPU, "2d", "TN")
    compiled = torch.compile(lambda a, b: general_gemm(a, b, FP32)[0], fullgraph=True, backend="aot_eager")
    assert_same(compiled(weight, x), exact_product(weight, x))


@pytest.mark.parametrize(
    ("recipe", "change", "error", "message"),
    [
        ("2d", {"_rowwise_data": None}, ValueError, "A has no rowwise"),
        ("per_tensor", {"_data": None, "_transpose_invalid": True}, ValueError, "A has no rowwise"),
        ("per_tensor", {"_scale_inv": torch.ones(2)}, ValueError, "A has scales of shape"),
        ("1d", {"_rowwise_scale_inv": torch.ones(160, 4)}, ValueError, "A has scales of shape"),
        ("2d", {"_rowwise_scale_inv": torch.ones(2, 2)}, ValueError, "A has scales of shape"),
        ("1d", {"_data_format": SimpleNamespace(name="COMPACT")}, ValueError, "A has its scales in the order"),
        ("swizzled", {"_rowwise_scale_inv": torch.ones(160, 9).byte()}, ValueError, "A has scales of shape"),
        ("mx", {"_rowwise_scale_inv": torch.ones(256, 12)}, TypeError, "A has scales of torch.float32"),
        ("2d", {"_rowwise_scale_inv": torch.ones(2, 4, device="meta")}, ValueError, "A has its scales on meta"),
        ("mx", {"_fp8_dtype": DType.kByte}, TypeError, "A holds"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_refused(recipe, change, error, message):
    (weight, x), out = operands(CPU, recipe, "TN", (4,)), CPU.poisoned((4, 160))
    vars(weight).update(change)
    with pytest.raises(error, match=message):
        general_gemm(weight, x, out=out)
    assert out.isnan().all()


def test_a_wrapper_or_nvfp4_without_the_needed_form_is_refused():
    hybrid = stand_ins.HybridQuantizedTensorStorage(rowwise_sub_storage=CPU.integers(4, 4), columnwise_sub_storage=None)
    for a, message in (
        (hybrid, "A has no columnwise"),
        (stand_ins.NVFP4TensorStorage(_rowwise_data=None), "A is NVFP4"),
    ):
        with pytest.raises(ValueError, match=message):
            general_gemm(a, CPU.integers(4, 4), layout="NN")


def test_a_quantizer_is_given_the_rounded_result(native):
    (weight, x), bias, quantizer = operands(native, "2d", "TN"), native.integers(160), Quantizer()
    result = general_gemm(weight, x, DType.kFloat16, quantizer, bias=bias)[0]
    assert result.quantized_by is quantizer and result.source.dtype == FP16
    assert_same(result.source, exact_product(weight, x) + bias)


@pytest.mark.parametrize("out_dtype", [None, FP32, DType.kFloat8E4M3])
@pytest.mark.parametrize("quantizer", [None, Quantizer(given=True)])
def test_a_quantised_out_is_filled_by_the_given_quantizer_or_by_its_own(quantizer, out_dtype):
    (weight, x), out = operands(CPU, "2d", "TN"), stored(CPU.integers(5, 30, 160), "per_tensor", nominal=FP16)
    out._quantizer = Quantizer(given=False)
    assert general_gemm(weight, x, out_dtype, quantizer, out=out)[0] is out
    assert out.quantized_by is (quantizer or out._quantizer) and out.source.dtype == (
        FP32 if out_dtype is FP32 else FP16
    )
    assert_same(out.source, exact_product(weight, x))


@pytest.mark.parametrize("tokens", [(24,), (4, 6)])
@pytest.mark.parametrize("format", ["fp8", "fp8_group", "mxfp8"])
def test_one_of_our_quantised_tensors_may_be_out(format, tokens):
    weight, x = CPU.integers(160, 64), CPU.integers(*tokens, 64)
    out = gs.quantize(CPU.normal(*tokens, 160), format)
    assert general_gemm(weight, x, out=out)[0] is out
    expected = gs.quantize(exact_product(weight, x).flatten(0, -2).float(), format)
    assert torch.equal(out.dequantize().flatten(0, -2), expected.dequantize())


def test_a_debug_quantizer_sees_the_result_and_may_replace_it():
    (weight, x), debugger, out = operands(CPU, "2d", "TN", (8,)), DebugQuantizer(), CPU.poisoned((8, 160))
    result = general_gemm(weight, x, quantization_params=debugger, out=out)[0]
    assert debugger.seen is out
    assert_same(result, -exact_product(weight, x))
    outs = general_grouped_gemm([weight], [x], [out.fill_(torch.nan)], [debugger := DebugQuantizer()], FP32)[0]
    assert outs[0] is out
    assert_same(debugger.seen, exact_product(weight, x))


@pytest.mark.parametrize("has_outs", [False, True])
def test_each_group_has_its_own_quantizer(has_outs):
    weights, xs = zip(*(operands(CPU, "2d", "TN", (count,)) for count in (4, 12)), strict=True)
    outs = [stored(CPU.integers(count, 160), "per_tensor") for count in (4, 12)] if has_outs else None
    results, _, _ = general_grouped_gemm(weights, xs, outs, quantizers := [Quantizer(), Quantizer()], FP32)
    assert results is outs or not has_outs
    for result, quantizer, weight, x in zip(results, quantizers, weights, xs, strict=True):
        assert result.quantized_by is quantizer
        assert_same(result.source, exact_product(weight, x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": stored(CPU.integers(4, 9), "1d")}, ValueError, "out has shape"),
        ({"accumulate": True}, ValueError, "accumulate adds to out, which is quantised"),
        ({"quantization_params": "fp8"}, TypeError, "quantization_params must be its Quantizer"),
        ({"out_dtype": DType.kFloat8E5M2}, TypeError, "out_dtype"),
        ({"out_dtype": DType.kByte}, TypeError, "out_dtype"),
        ({"out": torch.ones(4, 8), "quantization_params": Quantizer()}, ValueError, "out cannot take"),
        ({"out": gs.quantize(torch.ones(4, 8), "fp8"), "quantization_params": "mxfp8"}, TypeError, "out is in 'fp8'"),
        ({"out": gs.quantize(torch.ones(8, 4), "fp8_group").T}, ValueError, "out must be as"),
        ({"out": gs.quantize(torch.ones(4, 8), "fp8", dtype=E5M2)}, ValueError, "out must be as"),
    ],
)
def test_a_bad_quantised_result_is_refused_before_anything_is_written(options, error, message):
    saved, options = CPU.poisoned((4, 8)), {"out": stored(CPU.integers(4, 8), "1d")} | options
    with pytest.raises(error, match=message):
        general_gemm(CPU.integers(8, 16), CPU.integers(4, 16), gelu=True, gelu_input=saved, **options)
    assert saved.isnan().all()


def test_our_dtype_enum_has_its_names_and_numbers():
    assert all(DType[member.name].value == member for member in te.DType)
    for member, dtype in ((te.DType.kFloat32, FP32), (te.DType.kFloat16, FP16), (te.DType.kBFloat16, BF16)):
        assert general_gemm(torch.ones(2, 2), torch.ones(2, 2), member)[0].dtype == dtype
