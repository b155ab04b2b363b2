"""Products that are ragged along K, with an operand whose lines an index picks. Small integers make them exact."""

import pytest
import torch

import gemmsmith as gs
from gemmsmith.frontend.calls import call
from gemmsmith.planning.gpus import HOST
from gemmsmith.runtime import between
from gemmsmith.runtime.trial import Trial
from gemmsmith.runtime.warming import survey
from gemmsmith.runtime.warming.watching import watching
from tests.backends.hopper.test_schedules import label
from tests.support import assert_same, ends, exact_groups, meta

PLAIN = {"tile": (64, 64, 64), "cluster": (1, 1), "swap": False, "stages": 2}
COUNTS = (0, 1, 37, 0, 1100, 64, 0)  # The longest has three runs of steps.
SCHEDULES = [
    {},
    {"tile": (128, 256, 64), "stages": 3},
    {"tile": (128, 128, 128), "pipeline": "pingpong", "swap": True},
    {"tile": (128, 96, 48), "warp_tile": (64, 96), "pipeline": "unspecialized"},
    {"tile": (64, 24, 16), "warp_tile": (64, 24)},
    {"split_k": 3, "reduction": "last_arrival"},
    {"reduction": "tree", "blocks": 7, "whole_waves": 0},
    {"load": "threads"},
]


@pytest.fixture(autouse=True)
def _no_gather_into_memory(monkeypatch):
    monkeypatch.setitem(between.FUNCTIONS, "gather", lambda *_: pytest.fail("the rows were gathered into memory"))


def gathering_product(recording, tokens, index, other, offsets, side, schedule):
    recording.use_schedule(schedule)
    rows = recording.routed("gather", tokens, index, index)
    a, b = (rows, other) if side == "a" else (other, rows)
    return recording.product(recording.transpose(a), b, torch.float32, offsets)


def assert_exact(backend, side, schedule=None, counts=COUNTS, tokens=50, width=141, multiple=8):
    """NaN lies around the tokens, in the one that only the rows past the last group name, and in those rows."""
    size = sum(counts)
    values = backend.poisoned((tokens + 1, width), torch.bfloat16, multiple=multiple)
    values[1:] = backend.integers(tokens, width)
    index = torch.randint(1, tokens + 1, (size + 9,), dtype=torch.int32, device=backend.device)
    other, offsets = backend.integers(size + 9, 136), ends(backend, *counts)
    index[size:], other[size:] = 0, torch.nan
    a, b = (values[index], other) if side == "a" else (other, values[index])
    result = call(gathering_product, (values, index, other, offsets, side, schedule))
    assert_same(result, exact_groups(a.T, b, offsets))


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("fields", SCHEDULES, ids=label)
def test_either_operand_is_gathered_under_any_schedule(kernels, fields, side):
    assert_exact(kernels, side, gs.Schedule(**PLAIN | fields))


@pytest.mark.parametrize(("side", "cluster"), [("a", (2, 1)), ("b", (1, 2))])
def test_a_cluster_shares_the_other_operand(kernels, side, cluster):
    assert_exact(kernels, side, gs.Schedule(**PLAIN | {"cluster": cluster}))


@pytest.mark.parametrize("side", "ab")
def test_tokens_of_any_shape_and_alignment(backend, side):
    schedule = None if backend.name == "reference" else gs.Schedule(**PLAIN)
    for tokens, width, multiple in ((1, 64, 8), (7, 1, 8), (7, 1, 1), (7, 37, 1)):
        assert_exact(backend, side, schedule, (3, 0, 70), tokens, width, multiple)


def test_tuning_makes_up_the_matrix_that_is_gathered_from():
    """With fewer rows than tokens, the operand's own shape would be too small."""
    for side in "ab":
        tensors = meta(500, 64), meta(9, dtype=torch.int32), meta(9, 8), meta(2, dtype=torch.int32)
        with watching() as calls:
            call(gathering_product, (*tensors, side, None))
        (plan,) = survey._work(next(iter(calls))._replace(gpu=HOST)).plans
        assert (plan.gemm.ragged.gathered_side, plan.gemm.ragged.gathered_from) == (side, 500)
        assert Trial(plan.gemm, torch.device("cpu"), None).right_ones([plan, plan]) == [plan, plan]
