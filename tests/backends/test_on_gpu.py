"""What only the hardware can show: streams, graphs, threads, huge tensors and repeatability."""

import random
import threading

import pytest
import torch

import gemmsmith as gs
from gemmsmith.backends import counters
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from tests.support import LAYOUTS, assert_exact_product, assert_same, exact, relative_error

pytestmark = pytest.mark.gpu

REDUCTIONS = SPLIT_REDUCTIONS + STREAM_REDUCTIONS


def sharing(reduction):
    splits = {} if reduction in STREAM_REDUCTIONS else {"split_k": 12}
    return gs.Schedule(tile=(64, 64, 64), cluster=(1, 1), swap=False, reduction=reduction, **splits)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_strides_and_offsets(gpu, seed):
    draw = random.Random(seed)
    layout, dtype = LAYOUTS[seed % 4], (torch.bfloat16, torch.float16)[seed // 4 % 2]
    for _ in range(6):
        m, n, k = (int(2 ** draw.uniform(0, 12)) for _ in range(3))
        placed = [draw.choice([{}, {}, {"multiple": 1}, {"offset": draw.randrange(8)}]) for _ in range(2)]
        a, b = gpu.operands(m, n, k, layout, dtype, draw.choice([(), (), (3,)]), **placed[0])
        assert_exact_product(
            gpu, a, b, dtype=draw.choice([dtype, torch.float32]), row_major=draw.random() < 0.7, **placed[1]
        )


@pytest.mark.parametrize("shape", [(2048, 2048, 4096), (16, 4096, 14336), (256, 256, 24576)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_error_is_no_worse_than_cublas(gpu, shape, dtype):
    m, n, k = shape
    a, b = gpu.normal(m, k, dtype=dtype), gpu.normal(n, k, dtype=dtype).T
    expected = exact(a, b)
    assert relative_error(gs.matmul(a, b), expected) <= 1.25 * relative_error(a @ b, expected)


@pytest.mark.parametrize("shape", [(2048, 2304, 512), (16, 4096, 4096), (256, 256, 8192), (1152, 4096, 2048)])
def test_a_thousand_repeats_give_the_same_bits(gpu, shape):
    m, n, k = shape
    a, b = gpu.normal(m, k), gpu.normal(n, k).T
    first, changed = gs.matmul(a, b, out_dtype=torch.float32), torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(250):
        for result in [gs.matmul(a, b, out_dtype=torch.float32) for _ in range(4)]:
            changed |= (result != first).any()
    assert not changed
    assert relative_error(first, exact(a, b)) < 1e-4


@pytest.mark.parametrize(
    "fields", [{}, {"load": "threads", "store": "direct"}, {"load": "threads"}, {"pipeline": "simt"}], ids=str
)
def test_tensors_past_two_to_the_32_elements(gpu, fields):
    rows, schedule = 2**26 + 200, gs.Schedule(**fields)
    a, b = torch.zeros(rows, 64, dtype=torch.bfloat16, device="cuda"), gpu.integers(64, 64)
    probes = torch.tensor([0, 2**25 - 1, 2**25, 2**26 - 1, 2**26, rows - 1], device="cuda")
    a[probes] = gpu.integers(len(probes), 64)
    out = torch.full_like(a, torch.nan)
    gs.matmul(a, b, out=out, schedule=schedule)
    assert_same(out[probes], exact(a[probes], b))
    out[probes] = 0
    assert out.view(torch.int16).amax() == 0
    far = [tensor.as_strided((2, 64, 64), (2**32, 64, 1)) for tensor in (a, out)]  # The batch stride alone overflows.
    gs.matmul(far[0], b, out=far[1], schedule=schedule)
    assert_same(far[1], exact(far[0], b))
    del a, out, far
    torch.cuda.empty_cache()


def test_more_batches_than_a_grid_dimension_holds(gpu):
    a, b = gpu.integers(70_000, 8, 16), gpu.integers(70_000, 16, 8)
    assert_same(gs.matmul(a, b, schedule=gs.Schedule(distribution="tile")), exact(a, b))


def test_a_plain_product_allocates_only_its_output(gpu):
    a, b = gpu.normal(4096, 1024), gpu.normal(4096, 1024).T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = gs.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - before <= result.nbytes + (gpu.name == "triton") * 2**16  # Descriptors.


@pytest.mark.parametrize("reduction", [None, *REDUCTIONS])
def test_dependent_launch_waits_for_the_product_before(gpu, reduction):
    """Each product reads the last one's result as its weights, in memory that the allocator keeps reusing."""
    permutation = torch.eye(768, device="cuda", dtype=torch.bfloat16)[torch.randperm(768)]
    schedule = sharing(reduction) if reduction else None
    start = expected = gpu.integers(768, 128)

    def chain(x):
        for _ in range(40):
            x = gs.matmul(permutation, x, schedule=schedule)
        return x

    for _ in range(40):
        expected = exact(permutation, expected)
    assert_same(chain(start), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(start)
    graph.replay()
    assert_same(result, expected)


@pytest.mark.parametrize("reduction", [None, "counted", "linear"])
def test_everything_may_be_first_needed_during_capture(gpu, reduction, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        f"gemmsmith.backends.{'hopper.driver' if gpu.name == 'hopper' else 'triton.device'}._devices", {}
    )
    monkeypatch.setattr("gemmsmith.runtime.cache.entries", {})
    gs.backends._gpu_in.cache_clear()
    a, b = gpu.operands(100, 200, 3000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = gs.matmul(a, b, schedule=sharing(reduction) if reduction else None)
    for _ in range(2):
        a.copy_(gpu.integers(100, 3000))
        graph.replay()
        assert_same(result, exact(a, b))


def test_captured_launches_outlast_the_counter_pool(gpu, monkeypatch):
    monkeypatch.setattr(counters, "POOL_COUNTERS", 0)
    a, b = gpu.operands(100, 200, 3000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [gs.matmul(a, b, schedule=sharing(name)) for name in ("serial", "tree", "counted")]
    for _ in range(3):
        a.copy_(gpu.integers(100, 3000))
        graph.replay()
        for result in results:
            assert_same(result, exact(a, b))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_threads_streams_and_a_graph_run_at_once_beside_a_hog(gpu, reduction):
    schedule = sharing(reduction)
    operands = [gpu.operands(300, 320, 2000) for _ in range(4)]
    big, hog = (
        gpu.normal(4096, 4096),
        gs.Schedule(tile=(128, 256, 64), cluster=(1, 1), blocks=66, distribution="persistent"),
    )
    gs.matmul(big, big, schedule=hog), gs.matmul(*operands[0], schedule=schedule)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = gs.matmul(*operands[0], schedule=schedule)
    shared_stream, results = torch.cuda.Stream(), [[] for _ in operands]

    def work(stream, call, kept):
        with torch.cuda.stream(stream):
            kept.extend(call() for _ in range(60))

    jobs = [
        (torch.cuda.Stream(), lambda: gs.matmul(big, big, schedule=hog).shape, []),
        (torch.cuda.Stream(), lambda: (graph.replay(), captured.clone())[1], results[0]),
        (torch.cuda.Stream(), lambda: gs.matmul(*operands[1], schedule=schedule), results[1]),
        (shared_stream, lambda: gs.matmul(*operands[2], schedule=schedule), results[2]),
        (shared_stream, lambda: gs.matmul(*operands[3], schedule=schedule), results[3]),
    ]
    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.cuda.synchronize()
    for pair, kept in zip(operands, results, strict=True):
        assert_same(torch.stack(kept), exact(*pair).expand(60, -1, -1))


def test_a_thread_that_has_never_used_cuda_can_launch(gpu):
    a, b = gpu.operands(64, 64, 64)
    out = gpu.poisoned((64, 64))
    thread = threading.Thread(target=lambda: gs.matmul(a, b, out=out))
    thread.start(), thread.join()
    assert_same(out, exact(a, b))


def test_a_call_never_synchronises(gpu):
    a, b = gpu.operands(16, 512, 4096)
    gs.matmul(a, b)
    torch.cuda._sleep(200_000_000)
    gs.matmul(a, b)
    assert not torch.cuda.current_stream().query()
