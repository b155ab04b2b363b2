import math
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.runtime import cache, executable
from gemmsmith.runtime.templates import templated


@pytest.fixture(autouse=True)
def empty_cache():
    cache.clear()


@dataclass(frozen=True, slots=True)
class Box:
    content: object


def runs_of(function, *all_sizes):
    """Checks the result at each of the sizes, and counts how often the function itself had to run."""
    runs = []

    def counted(sizes):
        runs.append(None)
        return function(*sizes)

    for sizes in all_sizes:
        assert repr(templated(counted, (), sizes)) == repr(function(*sizes))
    return len(runs)


def test_a_function_runs_once_for_each_path():
    def function(a, b):
        return [Box({"tiles": -(-a // 128), "rest": 7 - a % b}), (math.prod((a, b)), "text")] if a > b else [a or 1]

    assert runs_of(function, (9, 2), (300, 7), (1, 2), (5, 5), (0, 3), (1000, 999)) == 3


@pytest.mark.parametrize(
    "use",
    [
        lambda size: math.gcd(size, 16),
        lambda size: size in {4, 5},
        lambda size: f"{size:03} {size!r}",
        lambda size: [0] * size,
        lambda size: (1 / size, size * 0.5, size**-0.5, math.sqrt(size), size < 5.5),
    ],
)
def test_a_use_that_reads_a_value_holds_for_that_value_alone(use):
    assert runs_of(use, (4,), (6,), (4,), (6,)) == 2


def test_templates_that_never_fit_do_not_pile_up():
    assert runs_of(str, *[(size,) for size in range(100)]) == 100
    assert [len(templates) for templates in cache.entries.values()] == [32]


def test_a_result_that_could_hide_a_size_is_refused():
    with pytest.raises(TypeError, match="a template cannot hold a function"):
        templated(lambda sizes: lambda: sizes, (), (3,))


@pytest.mark.parametrize("use", [lambda kept: kept[0], sum])
def test_a_size_that_was_kept_from_an_earlier_call_is_refused(use):
    kept = []
    templated(lambda sizes: kept.extend(sizes) or 0, (), (3,))
    with pytest.raises(AssertionError, match="kept a size"):
        templated(lambda sizes: use([*kept, *sizes]), (), (4,))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def trained(layer, *inputs):
    result = layer(*inputs)
    result.backward(empty(*result.shape))


META = {"device": "meta", "dtype": torch.bfloat16}
GATE = gs.fuse(lambda x, w, bias: F.silu((h := bias + x @ w.T)[..., :64]) * h[..., 64:])
CALLS = {
    "linear": lambda tokens: gs.linear(empty(tokens, 128), empty(72, 128), empty(72)),
    "mxfp4": lambda tokens: gs.linear(empty(2, tokens, 128), gs.quantize(empty(256, 128), "mxfp4")),
    "quantised result": lambda tokens: gs.linear(empty(tokens, 128), empty(256, 128), out_dtype="fp8_group"),
    "gate": lambda tokens: GATE(empty(1, tokens, 32), empty(128, 32), empty(1, 128)),
    "mlp": lambda tokens: trained(gs.nn.GatedMLP(128, 256, **META), empty(1, tokens, 128).requires_grad_()),
    "moe": lambda tokens: trained(
        gs.nn.Experts(4, 128, 256, **META), empty(tokens, 128), empty(tokens, 2, dtype=torch.int64), empty(tokens, 2)
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_new_token_count_is_not_lowered_again_and_gets_the_same_steps(call, monkeypatch):
    def compared(function, structure, sizes):
        result = templated(function, structure, sizes)
        assert repr(result) == repr(function(*structure, sizes))
        return result

    def template_count():
        return sum(len(value) for key, value in cache.entries.items() if key[0] is executable._lowered)

    monkeypatch.setattr(executable, "templated", compared)
    call(10)
    first = template_count()
    for tokens in (11, 100, 1001, 4096):
        call(tokens)
    assert template_count() == first > 0
    for tokens in (0, 1, 2, 64, 128, 256):  # These may take other paths.
        call(tokens)


def test_lowering_cannot_tell_a_stand_in_by_its_type():
    files = [file for folder in ("formats", "ir", "passes") for file in Path(gs.__file__).parent.glob(f"{folder}/*.py")]
    assert files and not [file.name for file in files if re.search(r"\bis (not )?int\b", file.read_text())]


def test_a_template_skips_no_check():
    gs.linear(empty(10, 128), empty(72, 128))
    with pytest.raises(ValueError, match=r"at most 2\^31 - 1"):
        gs.linear(empty(2**31, 128), empty(72, 128))
    with pytest.raises(ValueError, match=r"\(10, 120\)"):
        gs.linear(empty(10, 120), empty(72, 128))
