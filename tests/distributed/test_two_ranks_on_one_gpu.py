"""The real kernels and streams. All tests share a few shapes, because each new kernel compiles for a second."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gemmsmith.frontend.inductor.backend import BACKEND
from gemmsmith.runtime import copy_engines
from tests.distributed import claims, test_compiled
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


@worlds("symmetric")
def test_on_hopper_each_product_of_both_passes_overlaps_in_its_kernel(world):
    communicator = world.communicator(chunks=2, partial_dtype=torch.float16)
    with mock.patch.object(copy_engines, "enqueue", wraps=copy_engines.enqueue) as enqueue:
        claims.assert_gather_is_exact(world, communicator, rows=(ROWS + 6,), k=40, n=24)
        claims.assert_scatter_is_exact(world, communicator, rows=(ROWS + 6,), k=24, n=40)
    assert enqueue.call_count == 6 * copy_engines.can_meet_kernels(torch.device("cuda", 0))


@worlds("symmetric")
def test_a_late_rank_changes_no_bit(world):
    communicator, weight = world.communicator(chunks=2, check=False), torch.randn(ROWS, ROWS).to("cuda", torch.bfloat16)
    inputs, results = torch.randn(2, 2, ROWS, ROWS).to(weight)[:, world.rank], []
    for step in range(8):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(5_000_000 * (step // 2 % 2 == world.rank))
            hidden = communicator.all_gather_matmul(inputs[step % 2], weight.T)
            torch.cuda._sleep(5_000_000 * (step // 4 == world.rank))
            results.append(communicator.matmul_reduce_scatter(hidden, weight.T))
    torch.cuda.synchronize()
    assert not torch.equal(*results[:2]) and all(map(torch.equal, results, results[:2] * 4))


@worlds("symmetric")
def test_reduce_overhead_replays_both_passes(world):
    communicator = test_compiled.compiled(world.communicator(chunks=2), backend=BACKEND, mode="reduce-overhead")
    weight = claims.leaf(world.integers(ROWS, ROWS))
    for _ in range(4):
        whole, weight.grad = world.integers(2 * ROWS, ROWS), None
        shard = claims.leaf(world.share(whole))
        result = communicator.all_gather_matmul(shard, weight.T)
        assert_same(result, whole.double() @ weight.double().T)
        result.backward(whole)
        assert_same(shard.grad, 2 * world.share(whole.double() @ weight.double()))
        assert_same(weight.grad, whole.double().T @ whole.double())


@worlds("symmetric")
def test_gs_compile_overlaps_dtensors_over_symmetric_memory(world):
    options = {"symmetric_memory": True}
    test_compiled.assert_sequence_parallel_overlaps(world, (2, ROWS, 32), 1, codegen=True, options=options)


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
