"""A `QuantizedTensor` under `torch.compile` and `torch.export`."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import gemmsmith as gs
from gemmsmith.frontend.quantized import Form, QuantizedTensor, parts_of


class Model(torch.nn.Module):
    def __init__(self, case, format):
        super().__init__()
        self.case, self.format = case, format
        if case in WITH_WEIGHTS:
            self.weight = torch.nn.Parameter(gs.quantize(torch.randn(64, 64), format), requires_grad=False)
            self.experts = torch.nn.Parameter(gs.quantize(torch.randn(3, 64, 64), format), requires_grad=False)
        if case == "attribute":
            self.held = gs.quantize(torch.randn(64, 64), format)

    def inputs(self, tokens):
        x = torch.randn(tokens, 64)
        return (x, gs.quantize(torch.randn(tokens, 64), self.format)) if "input" in self.case else (x,)

    def forward(self, x, given=None):
        return CASES[self.case](self, x, given)


WITH_WEIGHTS = {
    "parameter": lambda model, x, given: gs.linear(x, model.weight),
    "spelling": lambda model, x, given: F.linear(x, model.weight) + x @ model.experts[1].T,
    "transpose": lambda model, x, given: gs.matmul(x, model.weight.T),
    "expert": lambda model, x, given: gs.linear(x, model.experts[1]) + gs.matmul(x, model.experts.mT[2]),
    "narrow": lambda model, x, given: gs.linear(x[:, 32:], model.weight.narrow(1, 32, 32)),
    "made beside a parameter": lambda model, x, given: gs.linear(x, model.weight) @ gs.quantize(x, model.format).T,
    "view returned": lambda model, x, given: (x + 1, model.experts[1].T),
    "joined": lambda model, x, given: gs.matmul(x, QuantizedTensor.cat([model.weight, model.experts[0]]).T),
    "from parts": lambda model, x, given: gs.linear(
        x, QuantizedTensor.from_parts(model.experts[0].codes, model.experts[1].scales, model.format)
    ),
    "read": lambda model, x, given: x * model.weight[:, 3] + model.weight.double().sum() + model.weight.dequantize()[0],
}
CASES = WITH_WEIGHTS | {
    "attribute": lambda model, x, given: gs.linear(x, model.held) + x @ model.held.T,
    "input": lambda model, x, given: gs.linear(x, given),
    "view of an input": lambda model, x, given: gs.matmul(x, given.T),
    "made": lambda model, x, given: gs.linear(x, gs.quantize(x, model.format)),
    "view of one made": lambda model, x, given: gs.linear(x[:, 32:], gs.quantize(x, model.format).narrow(1, 32, 32)),
    "made by the class": lambda model, x, given: gs.linear(
        x, QuantizedTensor(parts_of(gs.quantize(x, model.format)), Form(model.format))
    ),
    "parts of one made": lambda model, x, given: (
        x + gs.quantize(x, model.format).dequantize(),
        gs.quantize(x, model.format).codes.view(torch.uint8),
        gs.quantize(x, model.format).scales.float(),
    ),
    "returned": lambda model, x, given: (x + 1, gs.quantize(x * 2, model.format)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def python(code, **environment):
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}{code}"]
    return subprocess.check_output(command, env=os.environ | environment, text=True).split()


def comparable(result):
    return [
        (tensor.dequantize(), tensor.codes.view(torch.uint8), tensor.new_empty(0), torch.tensor(tensor.shape))
        if isinstance(tensor, QuantizedTensor)
        else tensor
        for tensor in (result if isinstance(result, tuple) else (result,))
    ]


def exported(model, strict):
    inputs = model.inputs(5)
    tokens = Dim("tokens", min=2, max=999) if len(inputs) == 1 else Dim.DYNAMIC  # A named one misses the parts.
    return torch.export.export(model, inputs, dynamic_shapes=[{0: tokens}] * len(inputs), strict=strict)


def under_inductor(case):
    """Inductor takes seconds for each graph that it has C++ to build for."""
    is_sampled = case in ("parameter", "view of an input", "made beside a parameter")
    return pytest.param(case, "inductor", "fp8_row", marks=() if is_sampled else pytest.mark.every_case)


@pytest.mark.parametrize(
    ("case", "backend", "format"), [*((case, "aot_eager", "mxfp4") for case in CASES), *map(under_inductor, CASES)]
)
def test_it_compiles_once_for_all_token_counts(case, backend, format):
    model = Model(case, format)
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
    model = Model(case, "fp8_row")
    with torch.inference_mode():
        inputs = model.inputs(5)
        result = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
        torch.testing.assert_close(comparable(result), comparable(model(*inputs)))


@pytest.mark.parametrize("view", ["q.T", "q.t()", "q.chunk(2, 1)[1]", "q[:, :32]", "q[:, 3:9]"])
def test_a_view_is_an_input_like_any_other(view):
    tensor = eval(view, {"q": gs.quantize(torch.randn(64, 64), "mxfp4")})
    result = torch.compile(lambda tensor: tensor[2:4] + 1, fullgraph=True, backend="aot_eager")(tensor)
    assert torch.equal(result, tensor[2:4] + 1)


def test_a_graph_follows_its_weight_through_every_change():
    model, x = Model("parameter", "fp8_row"), torch.randn(5, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x)
    for format, turned in (("fp8_row", False), ("fp8_row", True), ("fp8", False)):
        new = gs.quantize(torch.randn(64, 64), format)
        model.weight.data = new.T if turned else new
        torch.testing.assert_close(compiled(x), x @ model.weight.dequantize().T)


@pytest.mark.parametrize("write", [lambda q: q.mul_(2), lambda q: q.T.zero_(), lambda q: q[:, 3].fill_(0)])
def test_a_compiled_write_raises(write):
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(write, backend="aot_eager")(gs.quantize(torch.randn(8, 64), "fp8_row"))


def test_a_compiled_copy_writes():
    old, new = (gs.quantize(torch.randn(8, 64), "fp8_row") for _ in range(2))
    torch.compile(lambda old, new: old.copy_(new).sum(), fullgraph=True, backend="aot_eager")(old, new)
    assert torch.equal(old.dequantize(), new.dequantize())


def test_a_graph_break_beside_it_is_harmless():
    def function(x):
        made = gs.quantize(x, "fp8_row")
        torch._dynamo.graph_break()
        return gs.matmul(x, made.T) + len(made.tolist())

    x = torch.randn(5, 64)
    torch.testing.assert_close(torch.compile(function, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("product", [lambda q, x: q @ x, lambda q, x: x @ q, lambda q, x: q.T @ x])
def test_a_compiled_product_of_squares_keeps_its_order(product):
    tensor, x = gs.quantize(torch.randn(32, 32), "fp8"), torch.randn(32, 32)
    result = torch.compile(product, fullgraph=True, backend="aot_eager")(tensor, x)
    torch.testing.assert_close(result, product(tensor.dequantize(), x))


@pytest.mark.every_case
def test_the_compiler_s_caches_hit_in_a_second_process_and_tell_forms_apart(tmp_path):
    code = """
import torch, gemmsmith as gs
def run(function, x, weight):
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, fullgraph=True, dynamic=True)(x, weight), function(x, weight))
x, weight = torch.randn(5, 64), gs.quantize(torch.randn(64, 64), "fp8")
run(lambda x, weight: gs.matmul(gs.linear(x, weight), gs.quantize(x, "fp8").T), x, weight)
for operand in (weight, weight.T):
    run(lambda x, weight: x @ (weight + 0), x, operand)
counters = torch._dynamo.utils.counters
print(counters["inductor"]["fxgraph_cache_miss"], counters["aot_autograd"]["autograd_cache_bypass"])"""
    first, second = (python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert int(first[0]) > 0 and second == ["0", "0"]


@pytest.mark.filterwarnings("ignore:No complete tensor")
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.every_case)])
def test_an_export_runs_in_another_process_at_another_size(strict, tmp_path):
    for case in CASES:
        model = Model(case, "mxfp4")
        program = exported(model, strict)
        assert case == "attribute" or not program.constants, case
        inputs = model.inputs(9)
        torch.export.save(program, tmp_path / f"{case}.pt2")
        torch.save((inputs, comparable(model(*inputs))), tmp_path / f"{case}.pt")
    code = f"""
import torch
from tests.frontend.test_quantized_traced import CASES, comparable
for case in CASES:
    inputs, expected = torch.load({str(tmp_path)!r} + f"/{{case}}.pt")
    result = torch.export.load({str(tmp_path)!r} + f"/{{case}}.pt2").module()(*inputs)
    torch.testing.assert_close(comparable(result), expected, msg=case)
    print("ran")"""
    assert len(python(code)) == len(CASES)


@pytest.mark.parametrize("case", ["expert", "spelling", "view of one made"])
def test_an_export_decomposes_to_plain_tensors(case):
    model = Model(case, "fp8_row")
    program, inputs = exported(model, False).run_decompositions(), model.inputs(9)
    assert set(re.findall(r"gemmsmith\.(\w+)", program.graph_module.code)) == {"run"}
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize(("format", "options"), [("int4", {}), ("int4", {"symmetric": False}), ("nvfp4", {})])
def test_a_compiled_function_reads_every_part_and_none_for_one_that_is_absent(format, options):
    def rebuilt(tensor):
        tensor = tensor.detach()
        more = {"zeros": tensor.zeros, "global_scale": tensor.global_scale}
        return QuantizedTensor.from_parts(tensor.codes, tensor.scales, format, **more).dequantize(torch.float64)

    given = gs.quantize(torch.randn(4, 128), format, **options)
    assert torch.equal(torch.compile(rebuilt, fullgraph=True, backend="eager")(given), given.dequantize(torch.float64))
