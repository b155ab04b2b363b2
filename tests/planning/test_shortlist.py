"""Few kernels serve every token count, and they are about as good as the whole space."""

import random

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.hopper.planning import blocks, choosing
from gemmsmith.backends.hopper.planning.planner import HopperSearch
from gemmsmith.backends.hopper.planning.space import Space
from gemmsmith.planning.plan import Mode, Request
from gemmsmith.planning.shortlist import Band, band_of, bands_up_to, cover, rounded
from tests.support import h100_plan, meta

N, K = 5120, 13824
TOKENS = sorted({1, 2, 7, 8, 9, 128, 129, 2048, 2049, 16384, *np.geomspace(1, 16384, 150).astype(int).tolist()})
GATE = gs.fuse(lambda x, gate, up: torch.nn.functional.silu(x @ gate.T) * (x @ up.T))


def quantized(format, *shape):
    return gs.quantize(meta(*shape), format)


def grouped(a, b):
    return gs.explain(gs.grouped_matmul, a, b, offsets=meta(32, dtype=torch.int32), gpu="h100")


def product(a, b):
    return gs.explain(gs.matmul, a, b, gpu="h100")


PRODUCTS = {
    "forward": lambda tokens: product(meta(tokens, K), meta(N, K).T),
    "input gradient": lambda tokens: product(meta(tokens, N), meta(N, K)),
    "weight gradient": lambda tokens: product(meta(tokens, N).T, meta(tokens, K)),
    "gate": lambda tokens: gs.explain(GATE, meta(tokens, K), meta(N, K), meta(N, K), gpu="h100"),
    "mxfp4": lambda tokens: product(meta(tokens, K), quantized("mxfp4", N, K).mT),
    "mxfp4 on the left": lambda tokens: product(quantized("mxfp4", N, K), meta(rounded(tokens), K).T),  # Aligned rows.
    "fp8": lambda tokens: product(quantized("fp8_group", tokens, K), quantized("fp8_block", N, K).mT),
    "fp8 by int4": lambda tokens: product(quantized("fp8_row", tokens, K), quantized("int4", N, K).mT),
    "experts": lambda tokens: grouped(meta(8 * tokens, 2048), meta(32, 768, 2048).mT),
    "experts' gradient": lambda tokens: grouped(meta(8 * tokens, 768).T, meta(8 * tokens, 2048)),
}


def plan_at(kind, tokens):
    (plan,) = PRODUCTS[kind](tokens).plans
    return plan


def search_of(plan):
    return HopperSearch(Request(plan.gemm, plan.gpu, gs.Schedule(), Mode()))


@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_shortlist_of_at_most_32_kernels_holds_every_choice(kind):
    rows = 8 if "experts" in kind else 1
    chosen = {tokens: plan_at(kind, tokens).config for tokens in TOKENS}
    for most in (100, 3000, 16384):
        listed = [plan.config for plan in backends.shortlist(plan_at(kind, 40), rows * most)]
        assert {config for tokens, config in chosen.items() if 1 < tokens <= most} <= set(listed)
        assert listed[0] == plan_at(kind, 40).config
    assert len({chosen[1], *listed}) <= 32


@pytest.mark.parametrize("kind", PRODUCTS)
def test_the_shortlist_is_about_as_quick_as_the_best_of_the_whole_space(kind):
    plans = [plan_at(kind, tokens) for tokens in (8, 40, 96, 320, 1000, 1696, 4096, 12032)]
    ratios = [plan.estimated_us / search_of(plan).rivals(plan, 2)[0].estimated_us for plan in plans]
    assert max(ratios) < 1.1 and np.mean(ratios) < 1.03


@pytest.mark.parametrize("kind", PRODUCTS)
def test_an_array_of_kernels_gets_the_estimates_that_each_would_alone(kind):
    search = search_of(plan_at(kind, 333))
    space = Space(search._axes, search._model.traffic, search.extent, search.extent)
    rows = np.array(random.Random(0).sample(range(len(space)), 60))
    compared = 0
    for row, (time,) in zip(rows, space.times(rows, search.extent), strict=True):
        if (option := space.option(row)) and (best := search._ranked([option])[0][0]).is_lean:
            # A reduction may narrow the epilogue's chunks, which the table leaves out.
            assert time == pytest.approx(best.estimated_us, rel=0.15 if option.config.reduction else 1e-6)
            compared += 1
    assert compared > 40


def test_a_choice_does_not_depend_on_what_was_planned_before():
    def schedules(counts):
        choosing.winners_of.cache_clear()
        blocks.blocks_of.cache_clear()
        return {tokens: h100_plan(tokens, 1024, 2048).schedule for tokens in counts}

    assert schedules([3, 100, 700, 5000]) == schedules([5000, 700, 100, 3])


def test_tiles_follow_the_shape():
    """No short menu holds these, and each was within 3% of the quickest in a race on an H100."""
    assert h100_plan(320, 5120, 5120).schedule.tile in [(112, 128, 64), (80, 192, 64), (192, 80, 64)]
    assert h100_plan(1700, 3072, 8192).schedule.tile == (160, 256, 64)
    (plan,) = product(meta(12, 8192), quantized("mxfp4", 10240, 8192).mT).plans
    assert (plan.schedule.tile, plan.schedule.split_k) == ((16, 192, 256), 2)


@pytest.mark.parametrize("tokens", [1024, 2000, 4096])
def test_block_scales_are_not_swapped_at_many_rows(tokens):
    assert not plan_at("fp8", tokens).schedule.swap


def test_groups_that_leave_a_thin_last_wave_get_stream_k():
    offsets = meta(2, dtype=torch.int32)
    reports = [
        gs.explain(gs.grouped_matmul, meta(rows, 16384), meta(2, 4096, 16384).mT, offsets=offsets, gpu="h100")
        for rows in range(256, 2048, 128)
    ]
    assert "stream_k" in {report.plans[0].schedule.distribution for report in reports}


def test_every_token_count_rounds_up_to_a_point_of_its_band():
    points = {band: set(band.points) for band in bands_up_to(300_000)}
    for tokens in [*range(1, 17000), 262144, 262145]:
        assert rounded(tokens) in points[band_of(tokens)]
        assert tokens <= rounded(tokens) < max(tokens + 8, tokens * 1.016)


def test_a_cover_drops_an_all_rounder_and_passes_over_what_cannot_run():
    times = np.array([[1.2, 1.2], [1.0, 9.0], [9.0, 1.0], [0.5, 0.5]])
    assert sorted(cover(times, Band(0, 8, 24), 3, lambda row: row != 3)) == [1, 2]
    assert cover(times, Band(0, 8, 24), 1, lambda row: row != 3) == [0]
    assert cover(times, Band(0, 8, 24), 3, lambda row: False) == []
