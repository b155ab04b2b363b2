import hashlib
import statistics
from collections import Counter

import pytest

from gemmsmith.cli.bench.draws import RANGES, Sizes, drawn


def test_a_seed_draws_the_same_shapes_for_ever():
    """Published figures name their seeds, so a change here must be meant."""
    texts = ["\n".join(str(case) for suite in list(RANGES)[:count] for case in drawn(suite, 1)) for count in (6, 9)]
    assert [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts] == [
        "9c9e12a1ffca1f1a",
        "ef740a0b467b69c4",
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
