"""The kernels that wait and signal, with their moves, on simulated ranks whose pieces land late and out of order."""

import contextlib
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith as gs
from gemmsmith import Schedule
from gemmsmith.backends.hopper import driver
from gemmsmith.backends.hopper.launcher import HopperLauncher
from gemmsmith.distributed import in_kernel, pipelines
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.distributed.rows import as_rows, plain
from tests.distributed import claims
from tests.distributed.simulated_ranks import SimulatedRanks
from tests.support import assert_same, exact, relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL = {"tile": (64, 32, 64), "blocks": 3}


@pytest.fixture
def ranks(simulated, monkeypatch):
    """Makes ranks, which overlap in their kernels however few the rows."""
    enqueue, kept = HopperLauncher._enqueue, []  # A launch that is held outlives its call, and so must its tensors.
    monkeypatch.setattr(HopperLauncher, "_enqueue", lambda *given: kept.append(given) or enqueue(*given))
    monkeypatch.setattr(in_kernel, "_LEAST_ROWS", 1)
    return lambda size: SimulatedRanks(size, driver.open_device(None))


def integers(*shape, dtype=BF16):
    return torch.randint(-3, 4, shape).to(dtype)


def assert_gathers(ranks, shards, weight, chunks=None, waits=True, dtype=BF16, **fields):
    bias = integers(len(weight), dtype=dtype)
    epilogue = Epilogue(dtype, FP32, bias, "relu", 2.0, Schedule(**fields))

    def gather(link, rank):
        return pipelines.gather_and_multiply(link, as_rows("a", shards[rank]), weight.T, epilogue, True)

    whole = torch.cat([plain(shard, torch.float64) for shard in shards])
    expected = exact(whole, plain(weight, torch.float64).T, bias=bias, alpha=2, activation="relu")
    for result, gathered in ranks.run(gather, chunks):
        assert_same(result, expected)
        assert_same(plain(gathered, torch.float64), whole.double())
    assert bool(ranks.waits) == waits


def assert_scatters(ranks, operands, chunks=None, partial_dtype=None, c=None, dtype=BF16, schedules=None, **fields):
    bias = integers(len(operands[0][1]), dtype=dtype)

    def scatter(link, rank):
        (a, weight), schedule = operands[rank], schedules[rank] if schedules else Schedule(**fields)
        epilogue = Epilogue(dtype, FP32, bias, "relu", 0.5, schedule)
        return pipelines.multiply_and_scatter(link, as_rows("a", a), weight.T, epilogue, c and c[rank])()

    total = sum(0.5 * plain(a, torch.float64).double() @ plain(b, torch.float64).double().T for a, b in operands)
    total = total + sum(one.double() for one in c or ())
    assert_same(torch.cat(ranks.run(scatter, chunks, partial_dtype)), (total + bias.double()).relu())
    assert ranks.waits


@pytest.mark.parametrize(
    ("size", "rows", "chunks", "fields"),
    [
        (3, 70, None, SMALL),
        (2, 70, 3, SMALL),
        (3, 24, 2, {"tile": (16, 64, 64), "swap": True, "pipeline": "pingpong", "blocks": 2}),
        (2, 130, 1, {"tile": (64, 32, 64), "cluster": (2, 2)}),
        (2, 70, 1, SMALL | {"pipeline": "unspecialized", "load": "threads"}),
        (3, 20, 1, {"tile": (64, 32, 64), "reduction": "linear", "blocks": 5}),
        (2, 20, 1, {"tile": (64, 32, 64), "reduction": "last_arrival", "split_k": 2}),
    ],
    ids=str,
)
def test_a_gather_loads_no_piece_before_its_flag(ranks, size, rows, chunks, fields):
    assert_gathers(ranks(size), [integers(rows, 136) for _ in range(size)], integers(40, 136), chunks, **fields)


@pytest.mark.parametrize(
    ("format", "b_format"), [("fp8_group", "fp8_block"), ("fp8_row", "fp8_row"), ("mxfp8", None), ("mxfp4", "mxfp4")]
)
def test_quantised_rows_arrive_as_codes_and_scales(ranks, format, b_format):
    shards, weight = [claims.quantized(integers(22, 384), format) for _ in range(3)], integers(24, 384)
    assert_gathers(ranks(3), shards, claims.quantized(weight, b_format) if b_format else weight, chunks=2)


def test_rows_that_only_threads_can_load_are_not_copied_first(ranks):
    assert_gathers(ranks(2), [integers(9, 37) for _ in range(2)], integers(16, 40)[:, :37])


@pytest.mark.parametrize("fields", [{"load": "tma"}, {"reduction": "buffers", "split_k": 2}], ids=str)
def test_a_gather_that_the_kernel_refuses_is_finished_first(ranks, fields):
    shards = [integers(9, 37) for _ in range(2)]
    assert_gathers(ranks(2), shards, integers(16, 40)[:, :37], waits=False, **fields)


@pytest.mark.parametrize("format", [None, "fp8_row"])
def test_a_gathers_results_are_matrices_of_their_own(ranks, format):
    """A function may close over a tensor of their shape, and autograd lets them be changed in place."""
    whole, weight, shift = integers(16, 128), integers(24, 128), integers(16, 24)
    shards = (claims.quantized(whole, format) if format else whole).split(8)
    epilogue = Epilogue(BF16, FP32, activation=lambda z: z + shift)

    def gather(link, rank):
        with FlopCounterMode(display=False) if rank else contextlib.nullcontext():
            return pipelines.gather_and_multiply(link, as_rows("a", shards[rank]), weight.T, epilogue, True)

    for result, gathered in (group := ranks(2)).run(gather):
        assert_same(result, exact(gathered, weight.T) + shift)
        assert group.waits and not result._is_view() and not gathered._is_view()


@pytest.mark.parametrize(
    ("size", "rows", "chunks", "partial_dtype", "fields"),
    [
        (3, 70, None, None, SMALL),
        (4, 70, 2, BF16, SMALL),
        (3, 22, 2, FP16, {"tile": (16, 64, 64), "swap": True, "pipeline": "pingpong", "blocks": 2}),
        (2, 130, 1, None, {"tile": (64, 32, 64), "cluster": (2, 2), "distribution": "tile"}),
        (2, 70, 1, None, {"tile": (128, 48, 64), "pipeline": "unspecialized"}),
        (4, 64, 1, None, {"tile": (64, 48, 64), "store": "direct"}),
    ],
    ids=str,
)
def test_a_scatter_sums_once_every_part_has_come(ranks, size, rows, chunks, partial_dtype, fields):
    """Few SMs are free at a time, and no part comes until all of this rank's have left."""
    operands = [(integers(size * rows, 24), integers(44, 24)) for _ in range(size)]
    assert_scatters(ranks(size), operands, chunks, partial_dtype, **fields)


def test_ranks_of_a_scatter_may_differ_in_k_and_in_their_plans(ranks):
    operands = [(integers(3 * 27, k), integers(76, k)) for k in (72, 0, 136)]
    schedules = [Schedule(**SMALL), Schedule(**SMALL), Schedule(tile=(24, 64, 64), swap=True)]
    assert_scatters(ranks(3), operands, schedules=schedules)


def test_each_rank_scales_its_own_part_and_adds_its_own_c(ranks):
    operands = [tuple(claims.quantized(integers(rows, 128), "fp8_row") for rows in (140, 40)) for _ in range(2)]
    assert_scatters(ranks(2), operands, c=[integers(140, 40) for _ in range(2)], tile=(64, 32, 128), blocks=2)


def test_a_scatter_takes_an_operand_that_must_first_be_copied(ranks):
    operands = [(claims.quantized(integers(128, 32), "fp8").T, integers(24, 128)) for _ in range(2)]
    assert_scatters(ranks(2), operands)


def test_what_a_scatter_cannot_do_in_its_kernel_is_cut_into_launches(ranks, monkeypatch):
    def is_in_kernel(link, rank, dtype=BF16, b=None, **fields):
        a, epilogue = as_rows("a", integers(8, 8, dtype=dtype)), Epilogue(dtype, dtype, schedule=Schedule(**fields))
        return bool(in_kernel.exchange_for("scatter", link, a, a.parts[0] if b is None else b, epilogue))

    refused = [{"split_k": 2}, {"distribution": "stream_k"}, {"backend": "triton"}, {"dtype": torch.float64}]
    refused += [{"pipeline": "simt"}, {"dtype": FP32, "b": gs.quantize(integers(8, 8), "fp8_row").T}]
    assert all(ranks(2).run(is_in_kernel))
    assert not any(any(ranks(2).run(partial(is_in_kernel, **fields))) for fields in refused)
    for setting in (partial(gs.reserve_sms, 2), gs.batch_invariant):
        with setting():
            assert not any(ranks(2).run(is_in_kernel))
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert not any(ranks(2).run(is_in_kernel))


def test_the_order_of_arrival_changes_no_bit(ranks):
    operands, group = [(torch.randn(4 * 20, 64), torch.randn(24, 64)) for _ in range(4)], ranks(4)

    def scatter(link, rank):
        a, weight = operands[rank]
        return pipelines.multiply_and_scatter(link, as_rows("a", a), weight.T, Epilogue(FP32, FP32))()

    first, second = (torch.cat(group.run(scatter)) for _ in range(2))
    assert group.waits and torch.equal(first, second)
    assert relative_error(first, sum(exact(a, weight.T) for a, weight in operands)) < 1e-7


def test_a_function_is_applied_once_to_the_sum(ranks):
    operands, shift = [(integers(2 * 70, 24), integers(44, 24)) for _ in range(2)], integers(70, 44)
    epilogue = Epilogue(BF16, FP32, activation=lambda z: (z + shift).abs(), schedule=Schedule(**SMALL))

    def scatter(link, rank):
        a, weight = operands[rank]
        return pipelines.multiply_and_scatter(link, as_rows("a", a), weight.T, epilogue)()

    total = sum(exact(a, weight.T) for a, weight in operands)
    assert_same(torch.cat(ranks(2).run(scatter)), (total + shift.repeat(2, 1)).abs())


WAITING_FOR_A_DEAD_RANK = """
import sys, time, torch
from gemmsmith.distributed import pieces
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.ir.exchange import Exchange

exchange, epilogue = Exchange(sys.argv[1], 2, 0, 1, timeout_ms=300), Epilogue(torch.bfloat16, torch.bfloat16)
a, box = torch.ones(512, 256, dtype=torch.bfloat16, device="cuda"), torch.zeros(256, 256, device="cuda")
for flags in (1, 0):
    signals, start = torch.tensor([flags, flags, 0, 0, 0], dtype=torch.int32, device="cuda"), time.monotonic()
    if exchange.scatters:
        pieces.multiply_departing(exchange, a, a[:256], None, epilogue, (signals, box, box.clone()))
    else:
        pieces.multiply_arriving(exchange, a, a[:256], epilogue, signals)
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        print("failed with flags of", flags, "after its timeout:", time.monotonic() - start >= 0.3)
"""


@pytest.mark.gpu
@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["gather", "scatter"])
def test_a_piece_that_never_comes_is_an_error_and_no_hang(hopper, kind):
    command, release = [sys.executable, "-c", WAITING_FOR_A_DEAD_RANK, kind], os.environ | {"GEMMSMITH_DEBUG": "0"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=release)
    assert done.stdout == "failed with flags of 0 after its timeout: True\n", done.stderr
