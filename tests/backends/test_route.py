"""The `Route` kernel, bound directly, against a sort in plain Python."""

import math

import pytest
import torch

from gemmsmith import backends
from gemmsmith.ir.kernels import Route
from gemmsmith.planning.plan import Mode
from tests.support import GUARD

POISON = -77


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def histograms(request):
    """The back ends that may sort in two launches."""
    return request.getfixturevalue(request.param)


def routed(node, ids, weights):
    """Returns the outputs as flat lists, once it has checked that nothing was written around them."""
    memories = [ids.new_full((math.prod(out.shape) + 2 * GUARD,), POISON, dtype=out.dtype) for out in node.outputs]
    outputs = [memory[GUARD:-GUARD].view(out.shape) for memory, out in zip(memories, node.outputs, strict=True)]
    backends.bind_kernel(node, ids.device, None, Mode())((ids, weights, *outputs))
    assert all(memory[:GUARD].tolist() == memory[-GUARD:].tolist() == [POISON] * GUARD for memory in memories)
    return [output.flatten().tolist() for output in outputs]


def expected(node, ids, weights):
    groups, weights = [[] for _ in range(node.experts + 1)], weights.flatten().tolist()
    for choice, expert in enumerate(ids.flatten().tolist()):
        groups[expert if 0 <= expert < node.experts else -1].append(choice)
    offsets, tokens, rows, sorted_weights = [], [], [-1] * ids.numel(), []
    for group in groups[:-1]:
        for choice in group:
            rows[choice] = len(tokens)
            tokens.append(choice // node.top_k)
            sorted_weights.append(weights[choice])
        while len(tokens) % node.multiple:
            tokens.append(tokens[-1])
            sorted_weights.append(0)
        offsets.append(len(tokens))
    spare = node.rows - len(tokens)
    assert spare >= 0
    tokens += ([choice // node.top_k for choice in groups[-1]] + [0] * spare)[:spare]
    return [offsets, tokens, rows, sorted_weights + [0] * spare]


def assert_routes(backend, ids, experts, multiple):
    ids, weights = ids.to(backend.device), backend.normal(*ids.shape)
    node = Route(*ids.shape, experts, ids.dtype, weights.dtype, multiple)
    assert routed(node, ids, weights) == expected(node, ids, weights)


def mixed_ids(tokens, top_k, experts, dtype=torch.int64):
    """Expert 1 is idle, and some ids name no expert, if only by their high bits."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), dtype=dtype)
    ids[ids == 1] = torch.iinfo(dtype).min + 1
    return ids


@pytest.mark.parametrize(("multiple", "dtype"), [(1, torch.int32), (3, torch.int32), (128, torch.int64)])
def test_groups_are_padded_with_their_last_token(backend, multiple, dtype):
    for tokens in (1, 37, 700):
        assert_routes(backend, mixed_ids(tokens, 3, 5, dtype), 5, multiple)


@pytest.mark.parametrize("multiple", [1, 128])
def test_routing_at_the_extremes(backend, multiple):
    assert_routes(backend, torch.zeros(0, 2, dtype=torch.int64), 3, multiple)
    assert_routes(backend, torch.zeros(4, 0, dtype=torch.int64), 3, multiple)
    for expert, tokens in ((0, 128), (2, 129), (-1, 70)):
        assert_routes(backend, torch.full((tokens, 2), expert), 3, multiple)


def test_choices_of_no_expert_may_find_no_row_left(backend):
    assert_routes(backend, torch.tensor([[7], [0], [7], [1]]), 2, 8)


def test_padding_may_be_longer_than_a_block(backend):
    assert_routes(backend, mixed_ids(9, 2, 4), 4, 1500)


@pytest.mark.every_case
def test_more_experts_than_are_counted_at_once(backend):
    assert_routes(backend, mixed_ids(150, 2, 520), 520, 4)


@pytest.mark.parametrize(("multiple", "dtype"), [(1, torch.int64), (128, torch.int32)])
@pytest.mark.parametrize(("tokens", "experts"), [(1366, 1), (1500, 70), (2100, 600)])
def test_many_choices_are_sorted_by_histograms(histograms, tokens, experts, multiple, dtype):
    assert_routes(histograms, mixed_ids(tokens, 3, experts, dtype), experts, multiple)


def test_many_choices_at_the_extremes(histograms):
    for expert in (0, 2, -1):
        assert_routes(histograms, torch.full((2200, 2), expert), 3, 128)
    assert_routes(histograms, torch.arange(4400).view(-1, 2) // 1000, 5, 3)  # Each group ends in a span of its own.


def test_the_last_spans_may_be_empty(histograms):
    assert_routes(histograms, mixed_ids(16385, 8, 128), 128, 128)


@pytest.mark.parametrize("experts", [1023, pytest.param(1024, marks=pytest.mark.every_case)])
def test_the_most_experts_that_a_histogram_holds_and_one_more(histograms, experts):
    assert_routes(histograms, mixed_ids(1025, 4, experts), experts, 1 + experts % 2)


@pytest.mark.gpu
def test_one_graph_sorts_any_choices(gpu):
    ids, weights = mixed_ids(4096, 8, 128).to(gpu.device), gpu.normal(4096, 8)
    node, graph = Route(4096, 8, 128, ids.dtype, weights.dtype, 128), torch.cuda.CUDAGraph()
    outputs = [ids.new_empty(out.shape, dtype=out.dtype) for out in node.outputs]
    run = backends.bind_kernel(node, ids.device, None, Mode())
    run((ids, weights, *outputs))
    with torch.cuda.graph(graph):
        run((ids, weights, *outputs))
    for highest in (130, 1, 64):
        ids.random_(0, highest)
        graph.replay()
        assert [output.flatten().tolist() for output in outputs] == expected(node, ids, weights)
