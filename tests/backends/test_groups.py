"""Grouped products under each part of the kernel. Inputs are small integers, so every result is exact."""

import random

import pytest
import torch

import gemmsmith as gs
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS
from tests.backends.fences import fenced
from tests.backends.hopper.test_schedules import label
from tests.support import LAYOUTS, assert_exact_groups, assert_guards_intact, assert_same, ends, exact, exact_groups

PLAIN = {"tile": (64, 64, 64), "cluster": (1, 1), "swap": False, "stages": 2}
COUNTS = (0, 1, 37, 0, 150, 64, 0)
FEW = [
    {},
    {"tile": (128, 64, 64), "cluster": (2, 2), "pipeline": "pingpong", "swap": True},
    {"split_k": 3, "reduction": "buffers"},
    {"reduction": "tree", "blocks": 7, "whole_waves": 0},
]
MORE = [
    {"tile": (256, 128, 64), "cluster": (2, 1)},
    {"tile": (128, 256, 32), "cluster": (1, 2), "raster": "column", "swizzle": 2},
    {"tile": (16, 128, 128), "swap": True, "store": "direct"},
    {"pipeline": "unspecialized", "distribution": "tile"},
    {"load": "threads", "store": "threads"},
    {"tile": (128, 128, 64), "distribution": "persistent", "blocks": 2, "raster": "column", "swizzle": 2},
    *({"split_k": 3, "reduction": name} for name in SPLIT_REDUCTIONS if name != "buffers"),
    {"reduction": "linear", "blocks": 6, "cluster": (2, 1)},
]


def with_schedules(test):
    """The simulator takes a few seconds to build each kernel, so it leaves most reductions to one form."""
    return pytest.mark.parametrize("fields", FEW + MORE, ids=label)(test)


def skip_if_slow(kernels, fields, kept):
    if kernels.name == "simulated" and fields not in FEW + kept:
        pytest.skip("left to the GPU")


def schedule_of(fields):
    return gs.Schedule(**PLAIN | fields)


def rows_form(backend, counts, n, k, layout="TN", tail=0):
    a, _ = backend.operands(sum(counts) + tail, n, k, layout)
    _, b = backend.operands(1, n, k, layout, batch=(len(counts),))
    return a, b, ends(backend, *counts)


@with_schedules
def test_ragged_rows(kernels, fields):
    a, b, offsets = rows_form(kernels, COUNTS, 136, 200, tail=70)
    a[offsets[-1] :], b[[0, 3, 6]] = torch.nan, torch.nan  # None of it may reach a result.
    terms = {"bias": kernels.integers(len(COUNTS), 136), "c": kernels.integers(len(a), 136), "alpha": 2, "beta": 3}
    assert_exact_groups(kernels, a, b, offsets, schedule=schedule_of(fields), **terms)


@with_schedules
def test_ragged_depth(kernels, fields):
    skip_if_slow(kernels, fields, MORE[:2] + MORE[4:5])
    a, b = kernels.operands(136, 72, sum(COUNTS) + 9, "NT")
    a[:, -9:], b[-9:] = torch.nan, torch.nan
    c = kernels.integers(len(COUNTS), 136, 72, dtype=torch.float32)
    assert_exact_groups(kernels, a, b, ends(kernels, *COUNTS), schedule=schedule_of(fields), c=c)


@pytest.mark.parametrize("whole_waves", [None, 0, 1, 50])
@pytest.mark.parametrize(
    ("counts", "tail"), [(COUNTS, 0), ((0, 0, 0), 130), ((0, 200, 0), 0), ((1,) * 9, 200)], ids=str
)
def test_stream_k_shares_the_tiles_that_the_offsets_really_make(kernels, counts, tail, whole_waves):
    schedule = schedule_of({"reduction": "tree", "blocks": 7, "whole_waves": whole_waves})
    assert_exact_groups(kernels, *rows_form(kernels, counts, 72, 200, tail=tail), schedule=schedule)


@pytest.mark.parametrize("load", ["tma", "threads"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_both_ragged_forms(kernels, layout, load):
    if kernels.name == "simulated" and load == "threads" and layout != "NN":
        pytest.skip("left to the GPU")
    schedule, row_major = schedule_of({"load": load}), layout[0] == "T"
    assert_exact_groups(kernels, *rows_form(kernels, COUNTS, 72, 80, layout, 3), schedule=schedule, row_major=row_major)
    a, b = kernels.operands(72, 40, sum(COUNTS), layout)
    assert_exact_groups(kernels, a, b, ends(kernels, *COUNTS), schedule=schedule, row_major=row_major)


@pytest.mark.parametrize("groups", [1, 15, 16, 127, 128, 129, 4096])
def test_any_number_of_groups(kernels, groups):
    if kernels.name == "interpreted" and groups > 16:
        pytest.skip("the interpreter scans one element at a time")
    draw = random.Random(groups)
    share = min(1, (40 if kernels.is_emulated else 2000) / groups)
    counts = [draw.choice([1, 3, 70]) if draw.random() < share else 0 for _ in range(groups)]
    a, b, offsets = rows_form(kernels, counts, 8, 16, tail=1)
    assert_exact_groups(kernels, a, b, offsets.long().repeat_interleave(2)[::2], schedule=schedule_of({}))
    if groups < 200 or not kernels.is_emulated:
        assert_exact_groups(kernels, *kernels.operands(8, 8, len(a), "NT"), offsets, schedule=schedule_of({}))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bad_offsets_are_clamped(kernels, dtype, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_DEBUG", "0")
    extreme = torch.iinfo(dtype)
    wild = torch.tensor(
        [-5, 20, 7, extreme.min, 30, extreme.max - 2**31 + 2**30, 60], dtype=dtype, device=kernels.device
    )
    tame = ends(kernels, 0, 20, 0, 0, 10, 70, 0)
    for a, b in (rows_form(kernels, [0] * 7, 8, 16, tail=100)[:2], kernels.operands(8, 8, 100, "NT")):
        expected = gs.grouped_matmul(a, b, offsets=tame, out_dtype=torch.float32, schedule=schedule_of({}))
        out = kernels.poisoned(expected.shape)
        gs.grouped_matmul(a, b, offsets=wild, out=out, schedule=schedule_of({}))
        assert_same(out, expected)
        assert_guards_intact(out)
    monkeypatch.setenv("GEMMSMITH_DEBUG", "1")
    with pytest.raises(ValueError, match=r"offsets\[0\] is -5"):
        gs.grouped_matmul(a, b, offsets=wild, out=out, schedule=schedule_of({}))


SIZES = [(70, 136, 200), (1, 8, 8), (0, 8, 16), (130, 72, 0), (200, 264, 24), (8, 0, 8), *[(8, 16, 40)] * 30]


def assert_exact_list(backend, pairs, schedule):
    a, b = zip(*pairs, strict=True)
    bias, c = [backend.integers(y.shape[1]) for y in b], [backend.integers(len(x), y.shape[1]) for x, y in pairs]
    out = [backend.poisoned(own.shape) for own in c]
    gs.grouped_matmul(a, b, bias=bias, c=c, beta=2, out=out, schedule=schedule)
    for group, own in enumerate(out):
        assert_same(own, exact(a[group], b[group], bias=bias[group], c=c[group], beta=2))
        assert_guards_intact(own)


@pytest.mark.parametrize("update", ["shared", "global"])
@with_schedules
def test_a_list(kernels, fields, update):
    skip_if_slow(kernels, fields, [MORE[3], MORE[-3]] if update == "shared" else [])
    pairs = [kernels.operands(*sizes) for sizes in SIZES[: 8 if kernels.name == "interpreted" else None]]
    plainly = update == "shared" and kernels.name in ("triton", "interpreted")  # Which have no such field.
    assert_exact_list(kernels, pairs, schedule_of(fields | ({} if plainly else {"tensormap_update": update})))


@pytest.mark.parametrize("layouts", [["TT"], ["NN"], ["NT"], LAYOUTS], ids="+".join)
def test_a_list_in_any_layouts(kernels, layouts):
    pairs = [kernels.operands(*sizes, layouts[group % len(layouts)]) for group, sizes in enumerate(SIZES[:8])]
    assert_exact_list(kernels, pairs, schedule_of({}))


def test_a_list_with_one_unaligned_group(kernels):
    pairs = [kernels.operands(70, 72, 80), kernels.operands(33, 19, 45, multiple=1, offset=1)]
    assert_exact_list(kernels, pairs, None)


@pytest.mark.gpu
@pytest.mark.parametrize("update", ["shared", "global"])
def test_a_list_of_4096_groups_again_and_again(gpu, update):
    """Every tile is in another group, and each call's maps take the place of the last call's."""
    sizes = [(8 * (1 + group % 7), 8 * (1 + group % 5), 8 * (1 + group % 23)) for group in range(4096)]
    for _ in range(3):
        a, b = gpu.integers(4096, 56, 184), gpu.integers(4096, 184, 40)
        pairs = [(a[group, :m, :k], b[group, :k, :n]) for group, (m, n, k) in enumerate(sizes)]
        schedule = gs.Schedule(tensormap_update=update, store="tma")
        results = gs.grouped_matmul(*zip(*pairs, strict=True), out_dtype=torch.float32, schedule=schedule)
        expected = torch.cat([exact(*pair).flatten() for pair in pairs])
        assert_same(torch.cat([result.flatten() for result in results]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("fields", FEW[:2] + MORE[:2], ids=label)
def test_nothing_is_touched_beside_a_tensor(gpu, fields, at_end):
    """TMA reads real addresses even for what it fills with zeros, so the neighbouring pages are unmapped here."""
    offsets, schedule = ends(gpu, *COUNTS), schedule_of(fields)
    with fenced(gpu.integers(sum(COUNTS), 1032), at_end) as x, fenced(torch.empty_like(x), at_end) as out:
        assert_exact_groups(gpu, x.T, x, offsets, schedule=schedule)
        weights = gpu.integers(len(COUNTS), 1032, 1032)
        gs.grouped_matmul(x, weights, offsets=offsets, out=out, schedule=schedule)
        assert_same(out, exact_groups(x, weights, offsets))
        assert_same(gs.grouped_matmul([x], [x.T], schedule=schedule)[0], exact(x, x.T))
        assert_same(gs.matmul(x[:, 1:], x.T[1:], schedule=schedule_of({"load": "threads"})), exact(x[:, 1:], x.T[1:]))
