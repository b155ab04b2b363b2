"""After `gs.warm`, the real launchers ask for no kernel that it has not compiled."""

import threading

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.planning.plan import Mode
from gemmsmith.runtime import tuning
from gemmsmith.runtime.warming import watching
from tests.support import fp32_precision, h100_plan, meta

WIDTH, MOST = 512, 700
COUNTS = (1, 2, 3, 8, 20, 33, 64, 100, 128, 130, 256, 300, 384, 513, 640, MOST)
ON_META = {"device": "meta", "dtype": torch.bfloat16}


def leaf(*shape):
    return meta(*shape).requires_grad_()


def backward(result):
    result.backward(torch.empty_like(result))


def inference(module):
    return torch.no_grad()(lambda tokens: module(meta(1, tokens, WIDTH)))


def training(module):
    return lambda tokens: backward(module(leaf(1, tokens, WIDTH)))


def experts(trains, top_k=2, **options):
    module = gs.nn.Experts(8, WIDTH, 256, **options, **ON_META)

    def run(tokens):
        with torch.set_grad_enabled(trains):
            result = module(leaf(tokens, WIDTH), meta(tokens, top_k, dtype=torch.int64), leaf(tokens, top_k))
        return trains and backward(result)

    return run


def with_a_residual():
    weight, fused = leaf(WIDTH, WIDTH), gs.fuse(lambda x, weight, residual: F.gelu(x @ weight.T) + residual)
    return lambda tokens: backward(fused(leaf(tokens, WIDTH), weight, leaf(tokens, WIDTH)))


def quantized_by_hand():
    weight = gs.quantize(meta(WIDTH, WIDTH), "fp8_block")

    def run(tokens):
        gs.linear(gs.quantize(meta(tokens, WIDTH), "fp8_group"), weight)
        grad, x = (gs.quantize(meta(tokens, WIDTH).T, "fp8_group") for _ in range(2))
        gs.matmul(grad, x.T, out_dtype=torch.float32)

    return run


CASES = {
    "training": lambda: training(gs.nn.Linear(WIDTH, WIDTH, activation="gelu", **ON_META)),
    "FP8 training": lambda: training(gs.nn.Linear(WIDTH, WIDTH, recipe="fp8_block", **ON_META)),
    "an MLP in MXFP4": lambda: inference(gs.nn.GatedMLP(WIDTH, 1024, format="mxfp4", **ON_META)),
    "experts": lambda: experts(True),
    "FP8 experts": lambda: experts(False, format="fp8_block", activation_format="fp8_group"),
    "experts that train in FP8": lambda: experts(True, recipe="fp8_block"),
    "a residual": with_a_residual,
    "quantised by hand": quantized_by_hand,
    "an unaligned slice": lambda: lambda tokens: gs.linear(meta(tokens, WIDTH + 8)[:, 1:-7], meta(1001, WIDTH)),
    "into out": lambda: lambda tokens: gs.matmul(meta(tokens, 64).T, meta(tokens, WIDTH), out=meta(64, WIDTH)),
}


def assert_complete(gpu, run, example=WIDTH, counts=COUNTS):
    """By default the example has as many tokens as features, so that no size tells which is which."""
    gpu.needed.clear()
    with gs.warm(MOST):
        run(example)
    for tokens in counts:
        run(tokens)
        assert not gpu.missed(), f"at {tokens} tokens"
    assert len(gpu.compiled) == len(set(gpu.compiled))


@pytest.mark.parametrize("case", ["training", "an MLP in MXFP4", "FP8 experts"])
def test_no_token_count_needs_another_kernel(idle_gpu, case):
    assert_complete(idle_gpu, CASES[case]())


@pytest.mark.parametrize("idle_gpu", ["a100"], indirect=True)
@pytest.mark.parametrize("case", ["training", "quantised by hand"])
def test_nor_does_one_on_the_triton_back_end(idle_gpu, case):
    assert_complete(idle_gpu, CASES[case]())


@pytest.mark.every_case
@pytest.mark.parametrize("case", CASES)
def test_nor_does_any_count_at_all(idle_gpu, case):
    assert_complete(idle_gpu, CASES[case](), counts=range(1, MOST + 1))


@pytest.mark.parametrize("case", ["a residual", pytest.param("quantised by hand", marks=pytest.mark.every_case)])
def test_an_example_of_one_token_will_do(idle_gpu, case):
    assert_complete(idle_gpu, CASES[case](), example=1)


@pytest.mark.parametrize("example", [1, MOST])
def test_both_ways_to_route_are_warmed_by_either(idle_gpu, example):
    assert_complete(idle_gpu, experts(False, top_k=8), example)
    assert sum(source.main.startswith("routing/") for source in idle_gpu.compiled) == 4  # With the sum of the rows.


def test_the_tokens_of_all_sequences_count(idle_gpu):
    layer = gs.nn.Linear(WIDTH, WIDTH, **ON_META)
    shapes = (3, 5), (1, 1), (40, 1), (1, MOST), (3, 7), (3, 200)
    assert_complete(idle_gpu, lambda shape: backward(layer(leaf(*shape, WIDTH))), shapes[0], shapes)


def test_the_settings_of_the_block_are_the_ones_compiled_for(idle_gpu):
    def run(tokens):
        with gs.batch_invariant(), gs.reserve_sms(16):
            gs.linear(meta(tokens, WIDTH), meta(WIDTH, WIDTH))

    assert_complete(idle_gpu, run)


@pytest.mark.parametrize("idle_gpu", ["a100"], indirect=True)
def test_tf32_is_compiled_where_it_is_allowed(idle_gpu):
    with fp32_precision("tf32"), gs.warm(4):
        gs.linear(meta(4, 64, dtype=torch.float32), meta(64, 64, dtype=torch.float32))
    assert not idle_gpu.missed() and all("tf32" in kernel.constants[-1] for kernel in idle_gpu.compiled)


def test_tuned_schedules_are_compiled_up_to_the_limit(idle_gpu):
    for tokens, stages in ((77, 2), (MOST + 1, 3)):
        schedule = gs.Schedule(tile=(192, 40, 32), stages=stages)
        tuning.record(h100_plan(tokens, WIDTH, WIDTH, schedule=schedule), gs.Schedule(), Mode(), 1.0, 2.0)
    with gs.warm(MOST):
        gs.linear(meta(5, WIDTH), meta(WIDTH, WIDTH))
    gs.linear(meta(77, WIDTH), meta(WIDTH, WIDTH))
    assert not idle_gpu.missed()
    assert sum("192x40x32" in source.name for source in idle_gpu.compiled) == 1


def compiled_by(gpu, body):
    gpu.compiled.clear()
    with gs.warm(16):
        body()
    return set(gpu.compiled)


def test_calls_that_were_cached_before_the_block_are_seen(idle_gpu):
    run = CASES["training"]()
    assert compiled_by(idle_gpu, lambda: run(9)) == compiled_by(idle_gpu, lambda: run(9)) >= idle_gpu.needed


def test_gradients_are_compiled_only_if_a_backward_pass_ran_on_some_thread(idle_gpu):
    def train():
        thread = threading.Thread(target=backward, args=(forward(),))
        thread.start(), thread.join()

    def forward():
        return gs.linear(leaf(9, 64), leaf(64, 64))

    assert compiled_by(idle_gpu, forward) < compiled_by(idle_gpu, train) >= idle_gpu.needed


def test_a_function_that_was_compiled_before_the_block_is_seen(idle_gpu):
    def run(tokens):
        backward(compiled(torch.empty(tokens, 64, dtype=torch.bfloat16, requires_grad=True)))

    layer = gs.nn.Linear(64, 64, activation="gelu", dtype=torch.bfloat16)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    run(9)
    assert_complete(idle_gpu, run, 9, (2, 9, 100, MOST))


def test_a_list_gets_its_own_kernel_and_others(idle_gpu):
    idle_gpu.upload = lambda table, stream: (16, None)
    compiled = compiled_by(idle_gpu, lambda: gs.grouped_matmul([meta(8, 64), meta(16, 64)], [meta(64, 64)] * 2))
    assert compiled > idle_gpu.needed and not idle_gpu.missed()


def test_a_size_that_the_schedule_refuses_is_passed_over(idle_gpu):
    def run(tokens):
        gs.matmul(meta(tokens, 64), meta(64, 64), schedule=gs.Schedule(store="tma"), out=meta(64, tokens).T)

    with pytest.raises(gs.ScheduleError):
        run(9)
    assert_complete(idle_gpu, run, 16, (8, 16, 640))


def test_a_block_that_raises_compiles_nothing_and_stops_watching(idle_gpu):
    with pytest.raises(KeyError), gs.warm(16):
        gs.linear(meta(4, 64), meta(64, 64))
        raise KeyError
    assert not idle_gpu.compiled and not watching._watchers


def test_blocks_nest(idle_gpu):
    with gs.warm(16):
        inner = compiled_by(idle_gpu, lambda: gs.linear(meta(4, 64), meta(64, 64)))
        idle_gpu.compiled.clear()
    assert set(idle_gpu.compiled) == inner


def test_a_named_gpu_gets_kernels_from_the_cpu_and_the_cpu_needs_none(monkeypatch):
    kernels, x = [], torch.ones(4, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(backends.Kernel, "compile", lambda kernel: kernels.append(kernel))
    with gs.warm(16):
        assert gs.linear(x, x).eq(64).all()
    assert not kernels
    with gs.warm(16, gpu="h200"):
        gs.linear(x, x)
    assert {kernel.gpu.name for kernel in kernels} == {"H200"} and kernels[0].source.main == "probe.cu"


def test_a_block_with_no_product_warns():
    with pytest.warns(UserWarning, match="no product of gemmsmith's ran") as caught, gs.warm(16):
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("given", "error"),
    [(0, ValueError), (-1, ValueError), (2**31, ValueError), (8.0, TypeError), ("8", TypeError), (True, TypeError)],
)
def test_a_bad_limit_is_refused_before_the_block(given, error):
    with pytest.raises(error, match="max_tokens must be"):
        gs.warm(given)


@pytest.mark.gpu
def test_a_gpu_compiles_nothing_after_warming(hopper, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    weight = hopper.integers(320, 192)
    with gs.warm(200):
        gs.linear(hopper.integers(5, 192), weight, activation="relu")
    monkeypatch.setattr("gemmsmith.backends.hopper.driver.cubin_of", lambda source: pytest.fail(f"loads {source.name}"))
    with caplog.at_level("INFO", "gemmsmith"):
        for x in (hopper.integers(tokens, 192) for tokens in range(1, 201)):
            assert torch.equal(
                gs.linear(x, weight, activation="relu"), (x.float() @ weight.float().T).relu().bfloat16()
            )
    assert "compiled kernel" not in caplog.text
