"""TransformerEngine's functions, called as its modules call them, against float64."""

import doctest
import importlib

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.compat import transformer_engine as te
from gemmsmith.compat.transformer_engine import CommOverlapType, general_gemm, general_grouped_gemm
from tests.compat.launches import launches_of
from tests.compat.stand_ins import Quantizer
from tests.support import Backend, assert_guards_intact, assert_same, no_launch

IN, OUT = 64, 32
SPLITS = [1, 0, 19]
BF16, FP32 = torch.bfloat16, torch.float32
CPU = Backend("reference", "cpu")


def operands(backend, layout, tokens=(6, 4)):
    """A and B, as a linear layer has them."""
    weight, x, dy = backend.integers(OUT, IN), backend.integers(*tokens, IN), backend.integers(*tokens, OUT)
    return {"TN": (weight, x), "NN": (weight, dy), "NT": (x, dy)}[layout]


def grouped_operands(backend, layout):
    return map(list, zip(*(operands(backend, layout, (count,)) for count in SPLITS), strict=True))


def wide(operand):
    return operand.double() if isinstance(operand, torch.Tensor) else operand.dequantize(torch.float64)


def exact(a, b, layout="TN"):
    a, b = wide(a).flatten(0, -2), wide(b)
    return b.flatten(0, -2).T @ a if layout == "NT" else b @ (a.T if layout == "TN" else a)


def gelu(z):
    return F.gelu(z, approximate="tanh")


def through_gelu(gradient, preactivation):
    return torch.ops.aten.gelu_backward(gradient, preactivation.double(), approximate="tanh")


def assert_near(result, expected):
    """Within a rounding, and a GPU's approximate functions."""
    assert result.shape == expected.shape
    torch.testing.assert_close(result.double(), expected, rtol=2**-7 if result.dtype == BF16 else 2e-3, atol=5e-3)


def poisoned(backend, shape, dtype=FP32):
    return backend.poisoned((torch.Size(shape[:-1]).numel(), shape[-1]), dtype).unflatten(0, shape[:-1])


def exactly_quantized(values, format):
    """Small integers as codes, under scales that are powers of two and differ."""
    like = gs.quantize(values.cpu(), format).scales
    scales = (
        torch.randint(126, 129, like.shape).to(like.dtype) if format == "mxfp8" else 2.0 ** torch.randint_like(like, 3)
    )
    return gs.QuantizedTensor.from_parts(values.to(torch.float8_e4m3fn), scales.to(values.device), format)


def both_ways(values, format):
    return exactly_quantized(values, format), exactly_quantized(values.T.contiguous(), format).T


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
@pytest.mark.parametrize("tokens", [(24,), (6, 4), no_launch((0,)), no_launch((0, 4))])
def test_each_layout_is_exact_and_writes_only_out(native, layout, tokens):
    a, b = operands(native, layout, tokens)
    expected = exact(a, b, layout)
    out = poisoned(native, expected.shape)
    result, *rest = general_gemm(a, b, te.get_cublas_workspace(native.device), layout, out)
    assert result is out and rest == [None] * 3
    assert_same(out, expected)
    assert_guards_intact(out)


def test_the_result_has_the_operands_dtype_or_the_one_in_third_place(native):
    (weight, x), bias = operands(native, "TN"), native.integers(OUT)
    for third, dtype in ((None, BF16), (FP32, FP32)):
        result = general_gemm(weight, x, third, bias=bias, alpha=0.5, use_split_accumulator=True)[0]
        assert result.dtype == dtype
        assert_same(result, 0.5 * exact(weight, x) + bias)


def test_parameters_and_autocast_change_nothing():
    weight, x = (torch.nn.Parameter(own.float()) for own in operands(CPU, "TN"))
    with torch.autocast("cpu"):
        results = general_gemm(weight, x)[0], general_grouped_gemm([weight], [x])[0][0]
    for result in results:
        assert result.dtype == FP32 and not result.requires_grad
        assert_same(result, exact(weight, x))


@pytest.mark.parametrize("tokens", [(6, 4), (0, 4)])
@pytest.mark.parametrize(("beta", "kept"), [(None, 1), (0.5, 0.5), (0, 0)])
def test_a_weight_gradient_accumulates_in_fp32_beside_its_bias_gradient(native, tokens, beta, kept):
    (x, dy), before = operands(native, "NT", tokens), native.integers(OUT, IN, dtype=FP32) + 4096
    total = native.poisoned((OUT, IN))
    if kept:
        total.copy_(before)
    options = {"layout": "NT", "grad": True, "accumulate": True, "beta": beta, "out_dtype": FP32}
    _, bias_grad, _, _ = general_gemm(x, dy, out=total, bias=native.integers(OUT), **options)
    assert_same(total, exact(x, dy, "NT") + kept * before.double())
    assert_guards_intact(total)
    assert bias_grad.dtype == FP32
    assert_same(bias_grad, dy.double().sum((0, 1)))


@pytest.mark.parametrize("tokens", [(6, 4), no_launch((0, 4))])
@pytest.mark.parametrize("buffers", [False, True])
def test_gelu_returns_its_preactivation(native, tokens, buffers):
    (weight, x), bias = operands(native, "TN", tokens), native.integers(OUT)
    out, saved = (poisoned(native, (*tokens, OUT), BF16) if buffers else None for _ in range(2))
    y, _, preactivation, _ = general_gemm(weight, x, None, "TN", out, bias, True, saved, alpha=1 / 16)
    z = exact(weight, x) / 16 + bias
    assert_same(preactivation, z)
    assert_near(y, gelu(z))
    if buffers:
        assert y is out and preactivation is saved
        assert_guards_intact(out)
        assert_guards_intact(saved)


def test_grad_multiplies_by_the_derivative_of_gelu(native):
    (weight, dy), saved = operands(native, "NN"), 3 * native.normal(6, 4, IN)
    saved[0, 0, :2] = torch.tensor([1e30, -1e30])
    out = poisoned(native, (6, 4, IN))
    options = {"layout": "NN", "grad": True, "gelu": True, "gelu_in": saved, "alpha": 1 / 16}
    _, bias_grad, preactivation, _ = general_gemm(weight, dy, out=out, bias=native.integers(OUT), **options)
    assert_near(out, through_gelu(exact(weight, dy, "NN") / 16, saved))
    assert_guards_intact(out)
    assert_same(bias_grad, dy.double().sum((0, 1)))
    assert preactivation is None


@pytest.mark.parametrize("grad", [False, True])
def test_gelu_follows_the_accumulation(grad):
    (weight, x), out = operands(CPU, "TN"), CPU.integers(6, 4, OUT, dtype=torch.float16)
    saved, z = CPU.normal(6, 4, OUT) if grad else None, exact(weight, x) + 2 * out.double()
    general_gemm(weight, x, out=out, gelu=True, gelu_input=saved, grad=grad, accumulate=True, beta=2)
    assert_near(out, through_gelu(z, saved) if grad else gelu(z))


def test_the_derivative_of_gelu_may_overwrite_the_preactivation(native):
    (weight, dy), saved = operands(native, "NN"), native.normal(6, 4, IN)
    expected = through_gelu(exact(weight, dy, "NN"), saved)
    general_gemm(weight, dy, layout="NN", out=saved, gelu=True, gelu_input=saved, grad=True)
    assert_near(saved, expected)


def test_a_kernel_stores_gelu_its_preactivation_and_a_bias_gradient(kernels):
    (weight, x), bias = operands(kernels, "TN", (24,)), kernels.integers(OUT)
    out, saved, total = kernels.poisoned((24, OUT)), kernels.poisoned((24, OUT), BF16), kernels.poisoned((OUT, IN))
    general_gemm(weight, x, out=out, bias=bias, gelu=True, gelu_input=saved)
    assert_same(saved, exact(weight, x) + bias)
    assert_near(out, gelu(exact(weight, x) + bias))
    _, bias_grad, _, _ = general_gemm(x, saved, layout="NT", out=total.fill_(3), accumulate=True, grad=True, bias=bias)
    assert_same(total, exact(x, saved, "NT") + 3)
    assert_same(bias_grad, saved.double().sum(0))
    for written in (out, saved, total):
        assert_guards_intact(written)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}, {"quantization_params": "fp8_group"}])
def test_a_bias_gradient_is_the_plain_sum_whatever_follows_the_product(native, options):
    x, dy = operands(native, "NT")
    _, bias_grad, _, _ = general_gemm(x, dy, layout="NT", grad=True, bias=native.integers(OUT), **options)
    assert bias_grad.dtype == BF16 and bias_grad.is_contiguous()
    assert_same(bias_grad, dy.double().sum((0, 1)))


ORDERS = {
    "own": lambda a, b, out, bias, saved: general_gemm(a, b, None, "NN", out, bias, True, saved, True, True),
    "2.10": lambda a, b, out, bias, saved: general_gemm(
        a, b, FP32, None, True, saved, 1.0, None, True, "NN", out, bias, False, True, None, None, None, False
    ),
    "2.8": lambda a, b, out, bias, saved: general_gemm(
        a, b, te.get_cublas_workspace("cpu"), FP32, None, True, saved, 1, 1, True, "NN", out, bias, False, True
    ),
    "2.5": lambda a, b, out, bias, saved: general_gemm(
        a, b, te.get_cublas_workspace("cpu"), None, None, True, saved, True, "NN", out, bias, False, True
    ),
    "mixed": lambda a, b, out, bias, saved: general_gemm(
        a, b, None, None, True, gelu_in=saved, accumulate=True, layout="NN", out=out, bias=bias, grad=True
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_of_arguments_is_the_same_call(order):
    (weight, dy), saved, out = operands(CPU, "NN"), CPU.normal(6, 4, IN), CPU.integers(6, 4, IN, dtype=FP32)
    expected = through_gelu(exact(weight, dy, "NN") + out, saved)
    result, bias_grad, _, _ = ORDERS[order](weight, dy, out, CPU.integers(OUT), saved)
    assert result is out
    assert_near(out, expected)
    assert_same(bias_grad, dy.double().sum((0, 1)))


def test_fourth_place_takes_a_format_and_no_argument_comes_twice():
    weight, x = operands(CPU, "TN", (24,))
    assert general_gemm(weight, x, BF16, "mxfp8")[0].format == "mxfp8"
    with pytest.raises(TypeError, match="out_dtype twice"):
        general_gemm(weight, x, BF16, None, out_dtype=BF16)


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_the_layout_picks_from_a_pair(native, layout):
    a, b = (both_ways(native.integers(128, 128), format) for format in ("fp8_block", "fp8_group"))
    result, bias_grad, _, _ = general_gemm(a, b, FP32, layout, grad=True, bias=native.integers(128))
    picked = b[layout == "NT"]
    assert_same(result, exact(a[layout != "TN"], picked, layout))
    assert_same(bias_grad, wide(picked).sum(0))


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8"])
def test_a_quantised_input_flattens(format):
    weight, x = (exactly_quantized(own, format) for own in operands(CPU, "TN"))
    bias = CPU.integers(OUT, dtype=torch.float16)
    y, _, preactivation, _ = general_gemm(weight, x, FP32, bias=bias, gelu=True)
    assert preactivation.dtype == bias.dtype
    assert_same(preactivation, exact(weight, x) + bias)
    assert_near(y, gelu(exact(weight, x) + bias))


@pytest.mark.parametrize("tokens", [(6, 4), (0,)])
def test_fp8_tensors_have_a_scale_of_one(tokens):
    x, dy = operands(CPU, "NT", tokens)
    result = general_gemm(x.to(torch.float8_e4m3fn), dy.to(torch.float8_e5m2), layout="NT")[0]
    assert result.dtype == BF16
    assert_same(result, exact(x, dy, "NT"))


@pytest.mark.parametrize(
    ("format", "tokens"), [("fp8", (6, 4)), ("fp8_group", (24,)), ("fp8_block", (2, 128)), ("mxfp4", (6, 4))]
)
def test_a_quantised_result_is_that_of_the_flattened_sums(format, tokens):
    weight, x = operands(CPU, "TN", tokens)
    result = general_gemm(weight, x, out_dtype=BF16, quantization_params=format)[0]
    assert (result.format, result.shape) == (format, (*tokens, OUT))
    assert_same(wide(result).flatten(0, -2), wide(gs.quantize(exact(weight, x).flatten(0, -2).float(), format)))


@pytest.mark.parametrize("given", [False, True])
def test_gelu_is_quantised_and_its_preactivation_is_not(native, given):
    weight, x = operands(native, "TN")
    saved = poisoned(native, (6, 4, OUT), BF16) if given else None
    y, _, preactivation, _ = general_gemm(weight, x, gelu=True, gelu_input=saved, quantization_params="fp8_group")
    assert_same(preactivation, exact(weight, x))
    torch.testing.assert_close(wide(y), gelu(exact(weight, x)), rtol=2**-4, atol=5e-3)


def test_a_layer_compiles_whole():
    def layer(weight, x, total):
        y, _, saved, _ = general_gemm(weight, x, gelu=True)
        general_gemm(weight, x, out=total, gelu=True, gelu_in=saved, grad=True)
        kept = torch.empty_like(saved), torch.empty_like(saved)
        general_gemm(weight, x, gelu=True, gelu_input=kept[0])
        general_gemm(weight, x, gelu=True, gelu_input=kept[1], quantization_params="fp8_group")
        bias_grad = general_gemm(y, x, layout="NT", grad=True, bias=x)[1]
        return y, general_grouped_gemm([weight], [x])[0][0], kept, bias_grad

    (weight, x), total = operands(CPU, "TN"), torch.full((6, 4, OUT), torch.nan)
    y, grouped, kept, bias_grad = torch.compile(layer, fullgraph=True, backend="aot_eager")(weight, x, total)
    z = exact(weight, x)
    assert_near(y, gelu(z))
    assert_near(total, through_gelu(z, z))
    for result in (grouped, *kept):
        assert_same(result, z)
    assert_same(bias_grad, x.double().sum((0, 1)))


class Foreign:
    def __init__(self, values):
        self._data = values

    def dequantize(self):
        return 2 * self._data.float()


class ForeignTensor(torch.Tensor):
    def dequantize(self):
        return 2 * self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("wrap", [Foreign, lambda values: values.as_subclass(ForeignTensor)])
def test_an_object_is_taken_through_its_own_dequantize(wrap):
    weight, x = operands(CPU, "TN")
    result = general_gemm(wrap(weight), x)[0]
    assert result.dtype == BF16
    assert_same(result, 2 * exact(weight, x))


def ones(*shape, dtype=BF16, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"A": [[1.0]]}, TypeError, "A must be a tensor"),
        ({"A": ones(OUT, IN, dtype=torch.int8)}, TypeError, "A is torch.int8"),
        ({"A": ones(OUT, IN, dtype=FP32)}, TypeError, "A is torch.float32 and B"),
        ({"A": ones(OUT, IN, device="meta")}, ValueError, "A is on meta"),
        ({"A": ones(OUT, 8)}, ValueError, "A has shape .* inner sizes"),
        ({"A": (None, ones(OUT, IN))}, ValueError, "A has no rowwise"),
        ({"A": (ones(OUT, IN), ones(IN, OUT))}, ValueError, "A has a rowwise form"),
        ({"A": gs.quantize(ones(IN, OUT), "mxfp8"), "layout": "NN"}, ValueError, "A has 'mxfp8' blocks"),
        ({"B": gs.quantize(ones(6, IN, 4), "fp8_row").mT}, ValueError, "B has blocks that run down"),
        ({"B": ones()}, ValueError, "B must have at least"),
        ({"layout": "TT"}, ValueError, "layout"),
        ({"workspace": "NN"}, TypeError, "workspace"),
        ({"workspace": FP32, "out_dtype": BF16}, TypeError, "out_dtype"),
        ({"out_dtype": BF16}, TypeError, "out is torch.float32 and out_dtype"),
        ({"out_dtype": torch.float8_e4m3fn}, TypeError, "out_dtype"),
        ({"out": ones(24, OUT)}, ValueError, "out has shape"),
        ({"out": ones(4, 6, OUT).transpose(0, 1)}, ValueError, "out has strides"),
        ({"out": ones(OUT).expand(6, 4, OUT), "gelu": True}, ValueError, "out overlaps itself"),
        ({"out": None, "accumulate": True}, ValueError, "accumulate"),
        ({"bias": ones(1)}, ValueError, "bias has shape"),
        ({"beta": 0.5}, ValueError, "beta must be zero"),
        ({"alpha": ones()}, TypeError, "alpha"),
        ({"gelu": "tanh"}, TypeError, "gelu"),
        ({"gelu": True, "grad": True}, ValueError, "gelu_input"),
        ({"gelu_in": ones(6, 4, OUT)}, ValueError, "gelu_input"),
        ({"gelu": True, "gelu_input": ones(6, 4, 1)}, ValueError, "gelu_input has shape"),
        ({"quantization_params": "fp8"}, ValueError, "out cannot take"),
        ({"quantization_params": object()}, TypeError, "quantization_params"),
        ({"quantization_params": "fp8_block", "out": None}, ValueError, "quantization_params"),
        ({"ub": object(), "ub_type": CommOverlapType.AG}, TypeError, "ub must be"),
        ({"ub_algo": CommOverlapType.RS}, ValueError, "ub_type needs ub"),
        ({"extra_output": ones(6, 4, OUT)}, ValueError, "extra_output needs ub"),
        ({"bulk_overlap": True}, ValueError, "bulk_overlap"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(options, error, message):
    out = poisoned(CPU, (6, 4, OUT))
    with pytest.raises(error, match=message):
        general_gemm(**{"A": ones(OUT, IN), "B": ones(6, 4, IN), "out": out} | options)
    assert out.isnan().all()


CALLS = {
    "own": lambda a, b, out, **rest: general_grouped_gemm(a, b, None, "NN", out, **rest),
    "with workspaces": lambda a, b, out, **rest: general_grouped_gemm(
        a, b, out, BF16, te.get_cublas_workspace("cpu", False, True), "NN", **rest
    ),
    "with none": lambda a, b, out, m_splits, **rest: general_grouped_gemm(a, b, out, BF16, "NN", m_splits, **rest),
    "with quantizers": lambda a, b, out, **rest: general_grouped_gemm(a, b, out, [None] * 3, BF16, "NN", **rest),
    "out alone": lambda a, b, out, **rest: general_grouped_gemm(a, b, out, out_dtype=BF16, layout="NN", **rest),
    "keywords": lambda a, b, out, **rest: general_grouped_gemm(A=a, B=b, out=out, workspaces=[], layout="NN", **rest),
}


@pytest.mark.parametrize("order", CALLS)
def test_every_order_of_arguments_fills_a_single_output(native, order):
    (weights, dys), out = grouped_operands(native, "NN"), [native.poisoned((sum(SPLITS), IN), BF16)]
    result, bias, preactivation = CALLS[order](weights, dys, out, m_splits=SPLITS, single_output=True, grad=True)
    assert result is out and [own.numel() for own in (*bias, *preactivation)] == [0] * 6
    assert_same(out[0], torch.cat([exact(*pair, "NN") for pair in zip(weights, dys, strict=True)]))
    assert_guards_intact(out[0])


@pytest.mark.parametrize("use_bias", [None, True, False])
def test_groups_have_their_own_sizes_and_biases(native, use_bias):
    weights, xs = ([native.integers(*shape) for shape in own] for own in ([(8, 16), (24, 64)], [(3, 2, 16), (9, 64)]))
    biases = [native.integers(8), native.integers(24)]
    results, _, _ = general_grouped_gemm(weights, xs, bias=biases, use_bias=use_bias)
    for result, weight, x, bias in zip(results, weights, xs, biases, strict=True):
        assert_same(result, exact(weight, x) + (use_bias is not False) * bias)


@pytest.mark.parametrize("accumulate", [False, True])
def test_grouped_weight_gradients_come_with_bias_gradients(native, accumulate):
    (xs, dys), totals = grouped_operands(native, "NT"), [native.poisoned((OUT, IN)) for _ in SPLITS]
    for total in totals if accumulate else ():
        total.fill_(4096)
    options = {"layout": "NT", "m_splits": SPLITS, "grad": True, "use_bias": True, "accumulate": accumulate}
    _, bias_grads, _ = general_grouped_gemm(xs, dys, totals, [None] * 3, BF16, **options)
    for total, bias_grad, x, dy in zip(totals, bias_grads, xs, dys, strict=True):
        assert_same(total, exact(x, dy, "NT") + 4096 * accumulate)
        assert_guards_intact(total)
        assert_same(bias_grad, dy.double().sum(0))


@pytest.mark.parametrize("single_output", [False, True])
def test_grouped_gelu_and_its_derivative(native, single_output):
    (weights, xs), biases = grouped_operands(native, "TN"), [native.integers(OUT) for _ in SPLITS]
    weights = [weight / 16 for weight in weights]
    sums = torch.cat(list(map(exact, weights, xs)))
    z = sums + torch.cat([bias.expand(count, OUT) for bias, count in zip(biases, SPLITS, strict=True)])
    ys, _, saved = general_grouped_gemm(weights, xs, bias=biases, gelu=True, single_output=single_output)
    assert len(ys) == len(saved) == (1 if single_output else 3)
    assert_same(torch.cat(saved), z)
    assert_near(torch.cat(ys), gelu(z))

    outs = [native.poisoned(own.shape, BF16) for own in ys]
    options = {"gelu": True, "gelu_input": saved, "grad": True, "use_bias": True, "single_output": single_output}
    _, bias_grads, _ = general_grouped_gemm(weights, xs, out_list=outs, **options)
    assert_near(torch.cat(outs), through_gelu(sums, torch.cat(saved)))
    assert_guards_intact(outs[-1])
    assert_same(torch.stack(bias_grads), torch.stack([x.double().sum(0) for x in xs]))


def test_groups_may_be_quantised_and_so_may_their_results(native):
    weights = [both_ways(native.integers(128, 128), "fp8_block") for _ in SPLITS]
    xs = [(exactly_quantized(native.integers(count, 128), "fp8_group"), None) for count in SPLITS]
    expected = [exact(weight[0], x[0]) for weight, x in zip(weights, xs, strict=True)]
    (y,), _, _ = general_grouped_gemm(weights, xs, out_dtype=FP32, m_splits=SPLITS, single_output=True)
    assert_same(y, torch.cat(expected))
    results, _, _ = general_grouped_gemm(weights, xs, quantization_params=["fp8_group"] * 3)
    for result, sums in zip(results, expected, strict=True):
        assert_same(wide(result).cpu(), wide(gs.quantize(sums.float().cpu(), "fp8_group")))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("TN", {"bias": [ones(OUT)] * 3, "single_output": True}),
        ("TN", {"bias": [ones(OUT)] * 3, "gelu": True}),
        ("TN", {"gelu": True, "single_output": True}),
        ("NN", {"grad": True, "gelu": True, "gelu_input": [ones(count, IN) for count in SPLITS]}),
        ("NT", {"grad": True, "use_bias": True}),
        ("NT", {"grad": True, "use_bias": True, "accumulate": True, "out_list": list(ones(3, OUT, IN, dtype=FP32))}),
    ],
)
def test_all_groups_are_one_launch(idle_gpu, monkeypatch, layout, options):
    a, b = grouped_operands(CPU, layout)
    (plan,), others = launches_of(lambda: general_grouped_gemm(a, b, layout=layout, **options), monkeypatch)
    assert plan.schedule.load == "tma" and set(others) <= ({"fill_", "zero_"} if layout == "NT" else set())


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("TN", {"gelu": True, "bias": ones(OUT, dtype=torch.float16)}),
        ("TN", {"gelu": True, "gelu_input": ones(6, 4, OUT)}),
        ("TN", {"gelu": True, "gelu_input": ones(6, 4, OUT), "out": ones(6, 4, OUT, dtype=FP32), "accumulate": True}),
        ("TN", {"gelu": True, "gelu_input": ones(6, 4, OUT), "quantization_params": Quantizer()}),
        ("NN", {"gelu": True, "gelu_input": ones(6, 4, IN), "grad": True, "out": ones(6, 4, IN)}),
        ("NT", {"grad": True, "bias": ones(OUT)}),
        ("NT", {"grad": True, "bias": ones(OUT), "out": ones(OUT, IN, dtype=FP32), "accumulate": True}),
    ],
)
def test_gelu_and_the_bias_gradient_come_from_the_products_kernel(idle_gpu, monkeypatch, layout, options):
    a, b = operands(CPU, layout)
    (plan,), others = launches_of(lambda: general_gemm(a, b, layout=layout, **options), monkeypatch)
    assert plan.schedule.load != "threads" and set(others) <= ({"fill_", "zero_"} if layout == "NT" else set())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"A_list": ones(2, OUT, IN)}, TypeError, "A_list must be a list"),
        ({"B_list": [ones(4, IN)]}, ValueError, "B_list has length 1"),
        ({"B_list": [ones(4, IN), ones(4, 8)]}, ValueError, r"B_list\[1\] has shape"),
        ({"B_list": [ones(4, IN), ones(5, IN)]}, ValueError, r"out_list\[1\] has shape"),
        ({"m_splits": [3, 5]}, ValueError, "m_splits"),
        ({"single_output": True}, ValueError, "out_list has length 2"),
        ({"single_output": True, "out_list": [ones(9, OUT)]}, ValueError, r"out_list\[0\] has shape"),
        ({"use_bias": True}, TypeError, "bias must be a list"),
        ({"bias": [ones(OUT), ones(OUT, dtype=FP32)]}, TypeError, r"bias\[1\]"),
        ({"accumulate": True, "out_list": None}, ValueError, "accumulate"),
        ({"gelu": True, "grad": True}, ValueError, "gelu_input"),
        ({"D_dtype": BF16}, TypeError, "D_dtype"),
        ({"quantization_params": ["fp8", None]}, ValueError, "quantization_params"),
        ({"quantization_params": "fp8"}, ValueError, "quantization_params"),
        ({"out": []}, TypeError, "out_list twice"),
    ],
)
def test_bad_grouped_input_is_named_and_nothing_is_written(options, error, message):
    outs = [CPU.poisoned((4, OUT)) for _ in range(2)]
    with pytest.raises(error, match=message):
        general_grouped_gemm(**{"A_list": [ones(OUT, IN)] * 2, "B_list": [ones(4, IN)] * 2, "out_list": outs} | options)
    assert torch.cat(outs).isnan().all()


@pytest.mark.no_launch
def test_a_workspace_is_made_once_for_each_device(native):
    size = te.get_cublas_workspace_size_bytes() if native.device == "cuda" else 4 << 20
    workspace = te.get_cublas_workspace(native.device, False, False)
    assert (workspace.shape, workspace.dtype, workspace.device.type) == ((size,), torch.uint8, native.device)
    assert te.get_cublas_workspace(workspace.device) is workspace
    assert te.get_cublas_workspace(native.device, ub=True).shape == (3 * size,)
    assert [own.shape for own in te.get_cublas_workspace(native.device, grouped_gemm=True)] == [(size,)] * 4
    for arguments, message in (((native.device, True, True), "ub and grouped_gemm"), ((99,), "device=99")):
        with pytest.raises(ValueError, match=message):
            te.get_cublas_workspace(*arguments)


@pytest.mark.parametrize(("major", "mebibytes"), [(8, 4), (9, 32), (10, 32)])
def test_a_workspace_is_larger_from_hopper_on(monkeypatch, major, mebibytes):
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (major, 0)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert te.get_cublas_workspace_size_bytes() == mebibytes << 20


def test_a_scale_that_is_not_required_must_be_zero():
    assert [te.validate_gemm_scale(scale, True) for scale in (None, 0.0, 2.5)] == [1.0, 0.0, 2.5]
    assert [te.validate_gemm_scale(scale, False) for scale in (None, 0.0)] == [0.0, 0.0]
    with pytest.raises(ValueError, match="scale must be zero"):
        te.validate_gemm_scale(1.0, False)


@pytest.mark.no_launch
def test_any_operand_tells_its_device(native):
    x = native.integers(4, 32)
    given = x, exactly_quantized(x, "fp8"), (None, x), Foreign(x)
    assert [te.get_tensor_device(own) for own in given] == [x.device.index] * 4
    with pytest.raises(TypeError, match="tensor must be"):
        te.get_tensor_device("x")


@pytest.mark.parametrize("name", ["dense", "grouped"])
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"{te.__name__}.{name}"))
    assert results.attempted and not results.failed


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_format_for_weights_is_not_flattened_without_its_other_parts(format):
    weight, x = torch.randn(OUT, 128, dtype=BF16), gs.quantize(torch.randn(2, 4, 128), format)
    with pytest.raises(ValueError, match=f"B is in '{format}', which is for weights"):
        general_gemm(weight, x)
