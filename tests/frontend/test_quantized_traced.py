"""A `QuantizedTensor` under `torch.compile` and `torch.export`."""

import os
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

from tests.frontend import toy


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def python(code, **environment):
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}{code}"]
    return subprocess.check_output(command, env=os.environ | environment, text=True).split()


def comparable(result):
    return [
        (tensor.dequantize(), tensor.codes.view(torch.uint8), tensor.new_empty(0), torch.tensor(tensor.shape))
        if isinstance(tensor, toy.QuantizedTensor)
        else tensor
        for tensor in (result if isinstance(result, tuple) else (result,))
    ]


def exported(model, strict):
    inputs = model.inputs(5)
    tokens = Dim("tokens", min=2, max=999) if len(inputs) == 1 else Dim.DYNAMIC  # A named one misses the parts.
    return torch.export.export(model, inputs, dynamic_shapes=[{0: tokens}] * len(inputs), strict=strict)


@pytest.mark.parametrize(("backend", "format"), [("aot_eager", "mxfp4"), ("inductor", "fp8_row")])
@pytest.mark.parametrize("case", toy.CASES)
def test_it_compiles_once_for_all_token_counts(case, backend, format):
    model = toy.Model(case, format)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        x, *rest = model.inputs(tokens)
        with torch.compiler.set_stance(stance):
            result = comparable(compiled(x.requires_grad_(), *rest))
        expected = comparable(model(x, *rest))
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(both[0].sum(), x) for both in (result, expected)))


@pytest.mark.parametrize("case", ["expert", "view of one made", "returned", "read"])
def test_it_compiles_in_inference_mode(case):
    model = toy.Model(case, "fp8_row")
    with torch.inference_mode():
        inputs = model.inputs(5)
        result = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
        torch.testing.assert_close(comparable(result), comparable(model(*inputs)))


@pytest.mark.parametrize("view", ["q.T", "q.t()", "q.chunk(2, 1)[1]", "q[:, :32]", "q[:, 3:9]"])
def test_a_view_is_an_input_like_any_other(view):
    tensor = eval(view, {"q": toy.quantize(torch.randn(64, 64), "mxfp4")})
    result = torch.compile(lambda tensor: tensor[2:4] + 1, fullgraph=True, backend="aot_eager")(tensor)
    assert torch.equal(result, tensor[2:4] + 1)


def test_a_graph_follows_its_weight_through_every_change():
    model, x = toy.Model("parameter", "fp8_row"), torch.randn(5, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x)
    for format, turned in (("fp8_row", False), ("fp8_row", True), ("fp8", False)):
        new = toy.quantize(torch.randn(64, 64), format)
        model.weight.data = new.T if turned else new
        torch.testing.assert_close(compiled(x), x @ model.weight.dequantize())


@pytest.mark.parametrize("write", [lambda q: q.mul_(2), lambda q: q.T.zero_(), lambda q: q[:, 3].fill_(0)])
def test_a_compiled_write_raises(write):
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(write, backend="aot_eager")(toy.quantize(torch.randn(8, 64), "fp8_row"))


def test_a_compiled_copy_writes():
    old, new = (toy.quantize(torch.randn(8, 64), "fp8_row") for _ in range(2))
    torch.compile(lambda old, new: old.copy_(new).sum(), fullgraph=True, backend="aot_eager")(old, new)
    assert torch.equal(old.dequantize(), new.dequantize())


def test_a_graph_break_beside_it_is_harmless():
    def function(x):
        made = toy.quantize(x, "fp8_row")
        torch._dynamo.graph_break()
        return toy.product(x, made.T) + len(made.tolist())

    x = torch.randn(5, 64)
    torch.testing.assert_close(torch.compile(function, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("product", [lambda q, x: q @ x, lambda q, x: x @ q, lambda q, x: q.T @ x])
def test_a_compiled_product_of_squares_keeps_its_order(product):
    tensor, x = toy.quantize(torch.randn(32, 32), "fp8"), torch.randn(32, 32)
    result = torch.compile(product, fullgraph=True, backend="aot_eager")(tensor, x)
    torch.testing.assert_close(result, product(tensor.dequantize(), x))


def test_the_compiler_s_caches_hit_in_a_second_process_and_tell_forms_apart(tmp_path):
    code = """
import torch
from tests.frontend import toy
def run(function, x, weight):
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, fullgraph=True, dynamic=True)(x, weight), function(x, weight))
x, weight = torch.randn(5, 64), toy.quantize(torch.randn(64, 64), "fp8")
run(lambda x, weight: toy.product(toy.product(x, weight), toy.quantize(x, "fp8").T), x, weight)
for operand in (weight, weight.T):
    run(lambda x, weight: x @ (weight + 0), x, operand)
counters = torch._dynamo.utils.counters
print(counters["inductor"]["fxgraph_cache_miss"], counters["aot_autograd"]["autograd_cache_bypass"])"""
    first, second = (python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert int(first[0]) > 0 and second == ["0", "0"]


@pytest.mark.filterwarnings("ignore:No complete tensor")
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_runs_in_another_process_at_another_size(strict, tmp_path):
    for case in toy.CASES:
        model = toy.Model(case, "mxfp4")
        program = exported(model, strict)
        assert case == "attribute" or not program.constants, case
        inputs = model.inputs(9)
        torch.export.save(program, tmp_path / f"{case}.pt2")
        torch.save((inputs, comparable(model(*inputs))), tmp_path / f"{case}.pt")
    code = f"""
import torch
from tests.frontend.test_quantized_traced import comparable, toy
for case in toy.CASES:
    inputs, expected = torch.load({str(tmp_path)!r} + f"/{{case}}.pt")
    result = torch.export.load({str(tmp_path)!r} + f"/{{case}}.pt2").module()(*inputs)
    torch.testing.assert_close(comparable(result), expected, msg=case)
    print("ran")"""
    assert len(python(code)) == len(toy.CASES)


@pytest.mark.parametrize("case", ["expert", "spelling", "view of one made"])
def test_an_export_decomposes_to_plain_tensors(case):
    model = toy.Model(case, "fp8_row")
    program, inputs = exported(model, False).run_decompositions(), model.inputs(9)
    assert "gemmsmith." not in program.graph_module.code
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))
