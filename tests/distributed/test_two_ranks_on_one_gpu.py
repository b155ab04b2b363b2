"""The real kernels and streams. All tests share a few shapes, because each new kernel compiles for a second."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed import claims
from tests.distributed.ranks import worlds
from tests.support import assert_same

pytestmark = pytest.mark.gpu

ROWS = 256
SHAPE = {"rows": (ROWS,), "k": ROWS, "n": ROWS}
EITHER = worlds("gloo", "symmetric")


@EITHER
def test_results_and_gradients_are_those_of_one_process(world):
    claims.assert_gather_is_exact(world, world.communicator(chunks=2), **SHAPE)
    claims.assert_scatter_is_exact(world, world.communicator(chunks=2), activation="relu", **SHAPE)


@EITHER
def test_fp8_is_exact(world):
    claims.assert_quantized_is_exact(world, world.communicator(chunks=2), "fp8_group", "fp8_block", ROWS, ROWS, ROWS)


@EITHER
def test_transfers_follow_the_callers_stream(world):
    communicator = world.communicator(check=False)
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in ((3, 5), (1024, 1024), (3, 5)):  # The second outgrows the first symmetric buffer.
            claims.assert_transfers_are_exact(world, communicator, shape)
        tensor, waits = torch.zeros(1 << 18, device=world.device), []
        for step in range(4):
            if step % 2 == world.rank:
                torch.cuda._sleep(10_000_000)  # A transfer that does not wait for this rank reads stale values.
            waits.append(communicator.all_gather(tensor + step + 10 * world.rank))
        for step, wait in enumerate(waits):
            assert torch.equal(wait(), torch.cat([tensor + step, tensor + step + 10]))


@worlds("gloo")
def test_a_slowed_transfer_runs_during_a_product(world):
    a, weight, bias = world.integers(2 * ROWS, ROWS), world.integers(ROWS, ROWS), world.integers(ROWS)
    product = world.communicator(chunks=2, check=False).all_gather_matmul
    result = claims.assert_overlaps(world, lambda: product(world.share(a), weight.T, bias=bias, alpha=2), "all_gather")
    assert_same(result, 2 * a.double() @ weight.double().T + bias.double())


@worlds("gloo")
def test_ranks_compare_their_calls_on_the_gpu_when_the_group_has_no_cpu_back_end(world):
    with (
        mock.patch.object(dist, "get_backend_config", lambda _: "cuda:gloo"),
        pytest.raises(ValueError, match="tensor's shape"),
    ):
        world.communicator().all_gather(world.integers(1 + world.rank, 8))


@worlds("gloo")
def test_experts(world):
    for check in (True, False):  # Either way the layer gets 16 rows.
        claims.assert_moe_is_exact(world, [8, 8 - 3 * check], check, width=64, inner=64, tolerance=2**-6)


@worlds("symmetric")
def test_without_the_check_a_graph_captures_both_products(world):
    communicator = world.communicator(chunks=2, check=False)
    a, weight, bias = world.integers(2 * ROWS, ROWS), world.integers(ROWS, ROWS), world.integers(ROWS)

    def both():
        gathering = communicator.all_gather_matmul(world.share(a), weight.T, bias=bias, alpha=2)
        return gathering, communicator.matmul_reduce_scatter(a, weight.T, alpha=2)

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gathering, scattering = both()
    for _ in range(2):
        a.copy_(world.integers(*a.shape))
        graph.replay()
        product = 2 * a.double() @ weight.double().T
        assert_same(gathering, product + bias.double())
        assert_same(scattering, 2 * world.share(product))
