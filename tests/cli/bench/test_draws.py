import hashlib
import statistics
from collections import Counter

import pytest
import torch

from gemmsmith.cli.bench.draws import RANGES, Sizes, drawn


def test_a_seed_draws_the_same_shapes_for_ever():
    """Published figures name their seeds, so a change here must be meant."""
    texts = ["\n".join(str(case) for name in list(RANGES)[:count] for case in drawn(name, 1)) for count in (6, 9, 13)]
    assert [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts] == [
        "9c9e12a1ffca1f1a",
        "ef740a0b467b69c4",
        "6862f3f224319368",
    ]


@pytest.mark.parametrize("suite", RANGES)
def test_two_seeds_share_hardly_a_shape(suite):
    assert len(set(drawn(suite, 1)) & set(drawn(suite, 2))) <= 1


@pytest.mark.parametrize(
    ("suite", "family", "m", "n", "k"),
    [
        ("large", "", (2048, 32768, 128), (1024, 20480, 128), (1024, 20480, 128)),
        ("medium", "", (129, 2047, 1), (2048, 16384, 128), (2048, 16384, 128)),
        ("decode", "", (1, 128, 1), (1024, 32768, 128), (1024, 32768, 128)),
        ("deep", "", (32, 1024, 8), (32, 1024, 8), (2048, 131072, 128)),
        ("fp8", "block scales, M ≥ 1024", (1024, 8192, 1), (2048, 16384, 128), (2048, 16384, 128)),
        ("mxfp4", "mxfp4, M ≤ 16, 16M values or more", (1, 16, 1), (1024, 32768, 128), (1024, 32768, 128)),
        ("mxfp4", "mxfp4, M ≥ 256", (256, 8192, 1), (1024, 32768, 128), (1024, 32768, 128)),
        ("fp32", "M, N, K ≥ 1024", (1024, 8192, 1), (1024, 8192, 128), (1024, 8192, 128)),
        ("fp32", "M from 1 to 1023", (1, 1023, 1), (768, 8192, 128), (768, 8192, 128)),
        ("tf32", "", (1, 8192, 1), (768, 8192, 128), (768, 8192, 128)),
        *(("tiny", dtype, *[(1, 32, 1)] * 3) for dtype in ("bf16", "fp32")),
        *(("survey", dtype, *[(1, 65536, 1)] * 3) for dtype in ("bf16", "fp16", "fp32")),
    ],
)
def test_each_headline_has_forty_shapes_of_its_range(suite, family, m, n, k):
    cases = [case for case in drawn(suite, 3) if case.family == family]
    assert len(set(cases)) >= 40
    for axis, (least, most, step) in zip("mnk", (m, n, k), strict=True):
        assert {getattr(case, axis) for case in cases} <= set(range(least, most + 1, step))
    assert "16M" not in family or min(case.n * case.k for case in cases) >= 2**24


def test_large_has_the_three_layouts_of_training_alike():
    assert Counter(case.layout for case in drawn("large", 3)) == {"TN": 14, "TT": 14, "NT": 14}


def test_sizes_are_log_uniform_and_reach_both_ends():
    sizes = [Sizes(1024, 16384, 128).at(share / 1000) for share in range(1000)]
    assert (sizes[0], statistics.median(sizes), sizes[-1]) == (1024, 4096, 16384)


@pytest.mark.parametrize("suite", ["fp32", "tf32", "tiny", "survey"])
def test_the_general_suites_have_four_layouts_alike(suite):
    cases = drawn(suite, 3)
    assert Counter(case.layout for case in cases) == dict.fromkeys(("TN", "TT", "NN", "NT"), len(cases) / 4)
    assert {case.tf32 for case in cases} == {suite == "tf32"}


@pytest.mark.parametrize("suite", ["fp32", "tf32"])
def test_the_fp32_suites_are_plain_matrices_from_one_row_to_thousands(suite):
    cases = [case for seed in range(5) for case in drawn(suite, seed)]
    assert all(str(case) == f"{case.m}x{case.n}x{case.k} {case.layout} {suite}" for case in cases)
    assert {case.dtype for case in cases} == {torch.float32}
    assert min(case.m for case in cases) == 1 and max(case.m for case in cases) > 7000
    assert min(case.k for case in cases) == 768


@pytest.mark.parametrize("seed", range(3))
def test_tiny_has_huge_batches_of_which_a_quarter_broadcast(seed):
    cases = drawn("tiny", seed)
    assert Counter(case.dtype for case in cases) == {torch.bfloat16: 48, torch.float32: 48}
    assert Counter(case.broadcast for case in cases) == {"": 72, "a": 12, "b": 12}
    batches = sorted(case.batches for case in cases)
    assert 1000 <= batches[0] < 2000 and 10_000 < batches[48] < 100_000 and 500_000 < batches[-1] <= 1_000_000
    assert max(case.bytes for case in cases) <= 10**9


@pytest.mark.parametrize("seed", range(3))
def test_the_survey_keeps_its_shares_and_limits(seed):
    cases = drawn("survey", seed)
    batched = [case for case in cases if case.batches > 1]
    sliced = [case for case in cases if case.odd_offset or case.odd_pitch]
    assert Counter(case.dtype for case in cases) == {torch.bfloat16: 168, torch.float16: 164, torch.float32: 168}
    assert (len(batched), len(sliced), sum(bool(case.broadcast) for case in cases)) == (166, 125, 83)
    assert {case.broadcast for case in batched} == {"", "a", "b"} and 2048 < max(one.batches for one in batched) <= 4096
    assert len({(case.odd_offset, case.odd_pitch) for case in sliced}) == 3
    assert len({(case.layout, case.dtype, case.batches > 1) for case in sliced}) >= 22  # Kinds are not correlated.
    assert max(case.bytes for case in cases) <= 10**9 and max(case.flops for case in cases) <= 10**12
    for axis in "mnk":
        sizes = sorted(getattr(case, axis) for case in cases)
        assert sizes[0] == 1 and 50 < sizes[250] < 300 and sizes[-1] > 50_000


def test_only_a_single_row_or_column_with_no_batch_is_sometimes_a_vector():
    cases = drawn("survey", 3)
    for side, axis in ("am", "bn"):
        able = {case for case in cases if getattr(case, axis) == 1 and (case.batches == 1 or case.broadcast == side)}
        assert set() < {case for case in cases if side in case.vectors} < able
