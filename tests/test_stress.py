"""Long use: many launches, many graphs, many shapes, and running out of memory."""

import gc
import random
import sys

import pytest
import torch

import gemmsmith as gs
from gemmsmith.backends import reference as reference_backend
from gemmsmith.runtime import cache
from tests.stress import stress
from tests.support import assert_same, exact


def test_a_short_stress_finds_nothing(native):
    wrong, launches = stress(
        native.device, 2000 if native.device == "cuda" else 50, 0, 400 if native.device == "cuda" else 32
    )
    assert not wrong and launches >= 50


def test_the_stress_sees_a_write_beside_the_output(monkeypatch):
    run = reference_backend._run

    def overrun(gemm, tensors, *rest):
        run(gemm, tensors, *rest)
        if gemm.grouping == "k":
            out = tensors[gemm.outputs[0].name]
            out.as_strided((1,), (1,), out.storage_offset() - 1).zero_()

    monkeypatch.setattr(reference_backend, "_run", overrun)
    wrong, _ = stress("cpu", 50, 0, 32)
    assert wrong and all(name.startswith("grouped_matmul to (5,") for name in wrong)


@pytest.mark.gpu
def test_fifty_graphs_in_one_pool_replay_in_any_order_with_new_weights(gpu):
    weight, x, pool, graphs = gpu.integers(512, 4096), gpu.integers(200, 4096), torch.cuda.graph_pool_handle(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for rows in range(200, 0, -4):
            (graph := torch.cuda.CUDAGraph()).capture_begin(pool)
            result = gs.linear(x[:rows], weight, out_dtype=torch.float32)
            graph.capture_end()
            graphs.append((graph, result))
    for seed in range(3):
        torch.cuda.empty_cache()
        weight.copy_(gpu.integers(512, 4096))
        expected = exact(x, weight.T)
        for graph, result in random.Random(seed).sample(graphs, len(graphs)):
            graph.replay()
            assert_same(result, expected[: len(result)])


def test_memory_is_bounded_over_many_shapes(native, monkeypatch):
    """On a GPU, over 10,000. The cache of calls is full after the first half."""
    count = 10_000 if native.device == "cuda" else 600
    monkeypatch.setattr(cache, "CAPACITY", count // 10)
    x, weight, held = native.integers(count // 50, 64), native.integers(50 * 8, 64), []
    for number in range(count):
        gs.linear(x[: 1 + number // 50], weight[: 8 + 8 * (number % 50)])
        if number + 1 in (count // 2, count):
            gc.collect()
            held.append((sys.getallocatedblocks(), torch.cuda.memory_allocated() if native.device == "cuda" else 0))
    assert len(cache.entries) <= count // 10 and held[1][1] == held[0][1]
    assert held[1][0] - held[0][0] < 6 * count  # A kept call is over 40 blocks, and the cache's fill varies.


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory_works(gpu):
    a, b = gpu.operands(100, 200, 3000)
    schedule = gs.Schedule(tile=(64, 64, 64), reduction="counted", split_k=5)
    for too_much in (
        lambda: gs.matmul(a[:1].expand(2**30, -1), b, schedule=gs.Schedule(distribution="persistent")),
        lambda: gs.matmul(a, b, schedule=gs.Schedule(tile=(64, 64, 64), reduction="counted", split_k=10**7)),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            too_much()
        assert_same(gs.matmul(a, b, out_dtype=torch.float32, schedule=schedule), exact(a, b))
