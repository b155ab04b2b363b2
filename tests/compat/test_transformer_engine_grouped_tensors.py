"""`general_grouped_gemm_for_grouped_tensor`, against float64."""

import pytest
import torch

from gemmsmith.compat.transformer_engine import general_grouped_gemm_for_grouped_tensor as grouped_gemm
from tests.compat.launches import launches_of
from tests.compat.stand_ins import E5M2, RECIPES, exact_product, grouped, stored
from tests.support import Backend, assert_guards_intact, assert_same

FP32 = torch.float32
CPU = Backend("reference", "cpu")
IN, OUT, SPARE = 288, 160, 3


def operands(backend, layout, recipe=None, heights=(6, 0, 130)):
    """The members of A and B, and then each as a grouped tensor."""
    rows = "1d" if recipe == "2d" and layout == "TN" else recipe

    def members(shapes, recipe, *dtype):
        return [
            stored(one, recipe, *dtype) if recipe else one for one in (backend.integers(*shape) for shape in shapes)
        ]

    shapes = [(height if layout == "NT" else OUT, IN) for height in heights]
    a, b = members(shapes, recipe), members([(height, IN if layout == "TN" else OUT) for height in heights], rows, E5M2)
    grouped_a = grouped(a, recipe, ragged=layout == "NT", spare_rows=SPARE * (layout == "NT"))
    return a, b, grouped_a, grouped(b, rows, ragged=True, spare_rows=SPARE)


def results(a, b, layout):
    return [exact_product(*pair, layout) for pair in zip(a, b, strict=True)]


def output(members, layout):
    """A grouped tensor with these values in fp32, and the matrix of its groups' rows."""
    out = grouped([one.float() for one in members], ragged=layout != "NT", spare_rows=SPARE * (layout != "NT"))
    return out, out.rowwise_data.view(out.logical_shape)[: sum(map(len, members))]


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_each_recipe_is_exact_in_each_layout(backend, recipe, layout):
    a, b, grouped_a, grouped_b = operands(backend, layout, recipe)
    expected = results(a, b, layout)
    out, rows = output([one * torch.nan for one in expected], layout)
    assert grouped_gemm(grouped_a, grouped_b, out, layout=layout) is out
    assert_same(rows, torch.cat(expected))
    assert not out.rowwise_data[rows.numel() :].any()


@pytest.mark.parametrize("layout", ["TN", "NN"])
@pytest.mark.parametrize("recipe", [None, "per_tensor", "2d", "swizzled"])
def test_the_weights_may_be_a_list(native, recipe, layout):
    a, b, _, grouped_b = operands(native, layout, recipe)
    out, rows = output([one * torch.nan for one in results(a, b, layout)], layout)
    grouped_gemm(a, grouped_b, out, layout=layout)
    assert_same(rows, torch.cat(results(a, b, layout)))


@pytest.mark.parametrize("order", [(0, 2, 4), (4, 2, 0), (0, 1, 3), (1, 1, 1)])
def test_weights_may_lie_anywhere_in_one_allocation(order):
    (_, b, _, grouped_b), memory = operands(CPU, "TN"), CPU.integers(5, OUT, IN)
    a = [memory[index] for index in order]
    out, rows = output([one * torch.nan for one in results(a, b, "TN")], "TN")
    grouped_gemm(a, grouped_b, out)
    assert_same(rows, torch.cat(results(a, b, "TN")))


def test_groups_of_one_shape_need_no_first_dims(native):
    a, b, grouped_a, _ = operands(native, "TN", "2d", (128, 128))
    out = grouped([torch.full((128, OUT), torch.nan, device=native.device)] * 2, ragged=False)
    grouped_gemm(grouped_a, grouped(b, "1d", ragged=False), out)
    assert_same(out.rowwise_data.view(-1, OUT), torch.cat(results(a, b, "TN")))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("recipe", "packed"), [(None, False), (None, True), ("1d", False)])
def test_weight_gradients_may_be_a_list(native, recipe, packed, accumulate):
    a, b, grouped_a, grouped_b = operands(native, "NT", recipe)
    outs = list(native.poisoned((3, OUT, IN))) if packed else [native.poisoned((OUT, IN)) for _ in a]
    for out in outs if accumulate else ():
        out.fill_(4096)
    assert grouped_gemm(grouped_a, grouped_b, outs, layout="NT", accumulate=accumulate) is outs
    assert_same(torch.stack(outs), torch.stack(results(a, b, "NT")) + 4096 * accumulate)
    if not packed:
        assert_guards_intact(outs[1])


@pytest.mark.parametrize(("layout", "recipe"), [("TN", None), ("NN", "2d"), ("NT", None), ("NT", "1d")])
@pytest.mark.parametrize(("alpha", "beta"), [([0.5], [2.0]), ([1.0, 3.0, -2.0], [0.0, 1.0, 0.5])])
def test_factors_and_biases_are_tensors(native, layout, recipe, alpha, beta):
    a, b, grouped_a, grouped_b = operands(native, layout, recipe)
    sums, options = results(a, b, layout), {"alpha": alpha, "beta": beta}
    before, biases = [native.integers(*one.shape).double() for one in sums], native.integers(3, 1, sums[0].shape[1])
    scales = native.integers(sum(map(len, sums)) + SPARE, 1, dtype=FP32)
    expected = torch.cat([alpha[at % len(alpha)] * sums[at] + beta[at % len(beta)] * before[at] for at in range(3)])
    added = torch.cat([bias.expand(one.shape) for bias, one in zip(biases, sums, strict=True)])
    expected += added if layout == "NT" else added * scales[:-SPARE]
    if beta[0] == 0:
        before[0].fill_(torch.nan)
    out, rows = output(before, layout)
    options = {name: torch.tensor(values, device=native.device) for name, values in options.items()}
    options |= {"bias": grouped(list(biases), ragged=False), "bias_scale": None if layout == "NT" else scales.flatten()}
    grouped_gemm(grouped_a, grouped_b, out, layout=layout, **options)
    assert_same(rows, expected)


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_a_call_is_a_sum_of_the_counts_and_one_product(idle_gpu, monkeypatch, layout):
    a, b, grouped_a, grouped_b = operands(CPU, layout)
    out, _ = output(results(a, b, layout), layout)
    options = {"alpha": torch.ones(1), "beta": torch.ones(1), "layout": layout}
    options["bias"] = grouped([CPU.integers(1, out.logical_shape[1])] * 3, ragged=False)
    plans, others = launches_of(lambda: grouped_gemm(grouped_a, grouped_b, out, **options), monkeypatch)
    assert len(plans) == 1 and [name for name in others if not name.startswith("resolve")] == ["cumsum"]


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({}, {"B": torch.ones(4, IN)}, TypeError, "B must be a GroupedTensor"),
        ({}, {"layout": "NN"}, ValueError, "A and B have the inner sizes"),
        ({}, {"A": [CPU.integers(OUT, IN)] * 2}, ValueError, "A has length 2"),
        ({}, {"A": [CPU.integers(rows, IN) for rows in (OUT, OUT, 8)]}, ValueError, r"A\[2\] must have"),
        ({}, {"A": [torch.ones(OUT, IN)] * 3}, TypeError, "A is torch.float32 and B"),
        ({}, {"A": [CPU.integers(8, IN)] * 3}, ValueError, "out has a width"),
        ({}, {"alpha": torch.ones(2)}, ValueError, "alpha must have 1 or 3"),
        ({}, {"beta": 1.0}, TypeError, "beta must be a plain tensor"),
        ({}, {"bias_scale": torch.ones(139)}, ValueError, "bias_scale"),
        ({}, {"bias": grouped([torch.ones(1, 8)] * 3, ragged=False)}, ValueError, "bias must have one row"),
        ({}, {"bias": grouped([torch.ones(1, OUT)] * 3, ragged=False), "grad": True}, ValueError, "grad with bias"),
        ({"last_dims": torch.ones(3)}, {}, ValueError, "B has last_dims"),
        ({"rowwise_data": None}, {}, ValueError, "B has no rowwise"),
        ({"logical_shape": (200, IN)}, {}, ValueError, "B must hold"),
        ({"first_dims": torch.tensor([6, 0, 200])}, {}, ValueError, "B has first_dims"),
        ({"first_dims": torch.tensor([6, 130])}, {}, ValueError, "B's first_dims"),
        ({"first_dims": torch.tensor([5, 0, 130])}, {}, ValueError, "B has tensor_offsets"),
        ({"first_dims": torch.tensor([6, 0, 129])}, {}, ValueError, "out must have as many rows"),
        ({"quantizer": object()}, {}, TypeError, "B was made by"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(changes, options, error, message):
    a, b, grouped_a, grouped_b = operands(CPU, "TN")
    out, rows = output([one * torch.nan for one in results(a, b, "TN")], "TN")
    vars(grouped_b).update(changes)
    with pytest.raises(error, match=message):
        grouped_gemm(**{"A": grouped_a, "B": grouped_b, "out": out} | options)
    assert rows.isnan().all()
