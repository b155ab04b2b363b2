"""A program is plain data: it can be printed, read back, compared and verified."""

import ast
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.api.explain import calls_of
from gemmsmith.frontend.autograd import run, training_of
from gemmsmith.ir.sizes import ARITHMETIC, Symbolic, evaluate, symbol
from gemmsmith.ir.text import _value, parse
from tests.frontend.test_fuse import CASES


def program_of(op, *args, **kwargs):
    ((program, tensors),) = calls_of(op, args, kwargs)
    return program, tensors


def test_the_text_of_the_first_version_still_means_a_quantised_linear():
    """Exported graphs hold such texts."""
    text = """\
program(version=1, name='linear', schedule='', batch_invariant=False, must_fuse=0, sizes=())
v0: torch.float32[s0, s1] = input(attribute='x')
v1: torch.uint8[s2, s3] = input(attribute='weight')
v2: torch.uint8[s4, s5] = input(attribute="weight's scales")
v3: torch.float32[s3 * 2, s2] = dequantize(v1, v2, attribute=Decoding(format='mxfp4', block=(1, 32), transposed=True))
v4: torch.float32[s0, s2] = product(v0, v3, attribute=ProductOptions(list_key=(), recipe=None, group_multiple=1))
v5: torch.float32[s0, s2] = relu(v4)
assert s1 == (s3 * 2)
return [v5]"""
    x, weight = torch.randn(5, 64), gs.quantize(torch.randn(8, 64), "mxfp4")
    program, tensors = program_of(gs.linear, x, weight, activation="relu")
    assert str(program) == text and program.text == text.replace("\n", "; ")
    torch.testing.assert_close(run(parse(text), tensors, (), ())[0], (x @ weight.dequantize().T).relu())


@pytest.mark.parametrize("name", list(CASES))
def test_a_program_and_its_gradients_read_back_and_run_alike(name):
    function, shapes, _ = CASES[name]
    program, tensors = program_of(gs.fuse(function), *(torch.randn(shape, requires_grad=True) for shape in shapes))
    training = training_of(program, tensors)
    backward = training.backward(training.wanted.needs, (True,) * len(training.forward.outputs)).program
    for original in (program, training.forward, backward, training.tangents(training.wanted.needs).program):
        assert (again := parse(original.text)) is not original and again == original
        assert again.digest == original.digest == pickle.loads(pickle.dumps(original)).digest
    with torch.no_grad():
        results = torch.ops.gemmsmith.run(program.text + "\n", tensors, [], [])  # No cache has this very text.
        assert all(map(torch.equal, results, run(program, tensors, (), ())))


def test_one_program_serves_every_size_and_layout():
    sizes = [(0, 8), (1, 8), (8, 8), (300, 24)]
    digests = {program_of(gs.linear, torch.ones(k, m).T, torch.ones(8, k), torch.ones(8))[0].digest for m, k in sizes}
    assert len(digests) == 1
    assert program_of(gs.linear, torch.ones(3, 8), torch.ones(8, 8))[0].digest not in digests


def test_odd_numbers_and_names_stay_what_they_are():
    def function(x):
        return torch.where(x @ x > 0, math.inf, -0.0) * -2 + (x @ x).clamp(min=math.nan)

    function.__name__ = "a 'name'\nreturn [v0] # {é}"
    program, _ = program_of(gs.fuse(function), torch.ones(2, 2))
    assert parse(program.text).text == program.text and parse(program.text).name == function.__name__
    assert gs.fuse(function)(torch.ones(2, 2)).isnan().all()


@pytest.mark.parametrize("operation", ARITHMETIC)
def test_every_expression_reads_back(operation):
    inner = Symbolic("sub", (symbol("s0"), -2))
    expression = Symbolic(operation, (inner,) if operation in ("neg", "abs") else (-3, inner))
    again = _value(ast.parse(repr(expression), mode="eval").body)
    assert again == expression and evaluate(again, {"s0": 4}) == evaluate(expression, {"s0": 4})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version=1", "version=2", "version 2.*upgrade"),
        ("gelu(", "erase(", "no operation is called erase"),
        ("gelu(v", "add(v", "add takes 2"),
        ("= product(v0", "= product(v9", "not a program"),
        ("v2: torch.float32", "v2: torch.float16", "permute gives torch.float32"),
        ("attribute=(1, 0)", "attribute=(1, 1)", "no order"),
        ("attribute='x'", "attribute=__import__('os')", "is no value"),
        ("assert s1", "assert s9", "nothing gives the sizes"),
        ("return", "return return", "not a program"),
    ],
)
def test_a_damaged_text_is_refused(old, new, message):
    text = program_of(gs.linear, torch.ones(3, 8), torch.ones(8, 8), activation="gelu")[0].text
    assert old in text
    with pytest.raises(ValueError, match=message):
        parse(text.replace(old, new))


def test_sizes_and_dtypes_are_checked_when_a_text_runs_even_without_its_assertions():
    text = program_of(gs.fuse(F.linear), torch.ones(3, 8), torch.ones(8, 8))[0].text
    bare = "; ".join(line for line in text.split("; ") if not line.startswith("assert"))
    for source in (text + "\n", bare):
        with pytest.raises(ValueError, match=r"needs s1 == s3|inner sizes"):
            torch.ops.gemmsmith.run(source, [torch.ones(3, 8), torch.ones(8, 9)], [], [])
    with pytest.raises(TypeError, match=r"must be torch\.float32"):
        torch.ops.gemmsmith.run(text, [torch.ones(3, 8).half(), torch.ones(8, 8)], [], [])
