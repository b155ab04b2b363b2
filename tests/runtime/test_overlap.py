"""The check of `out` against every other tensor is exact, and takes n log n steps for a list of n."""

import itertools
import random

import pytest
import torch

import gemmsmith as gs
from gemmsmith.runtime import overlap
from tests.support import assert_same, exact

CUTS = {
    "rows": lambda count: torch.zeros(4 * count, 8).split(4),
    "columns": lambda count: torch.zeros(4, 8 * count).split(8, 1),
    "interleaved_rows": lambda count: torch.zeros(4, count, 8).unbind(1),
    "interleaved_columns": lambda count: torch.zeros(4, 8, count).unbind(2),
    "transposed": lambda count: torch.zeros(8, 4 * count).T.split(4),
    "tiles": lambda count: [tile for rows in torch.zeros(count // 8, 256).split(4) for tile in rows.split(8, 1)],
}


@pytest.mark.parametrize("cut", CUTS)
def test_slices_of_one_buffer_are_not_compared_in_pairs(cut, monkeypatch):
    compared, share_memory = [], overlap._share_memory
    monkeypatch.setattr(overlap, "_share_memory", lambda *pair: compared.append(pair) or share_memory(*pair))
    outs = list(CUTS[cut](1024))
    assert overlap.OverlapCheck(["out"] * len(outs), range(len(outs)), outs)(outs)
    assert len(compared) <= len(outs) == 1024


def test_a_list_writes_each_slice_of_one_buffer(native):
    a, b = native.integers(64, 4, 8), native.integers(64, 8, 8)
    buffer = native.poisoned((4, 64 * 8))
    gs.grouped_matmul(list(a), list(b), out=list(buffer.split(8, 1)))
    assert_same(buffer, torch.cat(list(exact(a, b)), 1))


def test_it_agrees_with_a_comparison_of_every_element():
    draw, places, verdicts = random.Random(0), torch.arange(24 * 24), set()

    def view():
        matrix = places[draw.randrange(3) :][: 20 * 24].view(draw.choice([(20, 24), (20, 24), (40, 12)]))
        rows, columns = (
            slice(at := draw.randrange(size), at + draw.randint(1, 8), draw.randint(1, 2)) for size in matrix.shape
        )
        return matrix[rows, columns].T if draw.random() < 0.3 else matrix[rows, columns]

    for _ in range(1000):
        outs = [view() for _ in range(4)]
        meet = any(torch.isin(a.flatten(), b.flatten()).any() for a, b in itertools.combinations(outs, 2))
        check = overlap.OverlapCheck(["out"] * 4, range(4), outs)
        verdicts.add(meet)
        if meet:
            with pytest.raises(ValueError, match="overlaps out of group"):
                check(outs)
        else:
            assert check(outs)
    assert verdicts == {False, True}
