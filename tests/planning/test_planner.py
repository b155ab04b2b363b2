import dataclasses
import gc
import pickle
import weakref

import pytest
import torch

import gemmsmith as gs
from gemmsmith.backends.hopper.planning.traits import both_traits_of, traits_of
from gemmsmith.cli.bench.cases import SUITES, random_cases
from gemmsmith.cli.bench.command import SUITES as ALL_SUITES
from gemmsmith.cli.bench.grouped import ListCase
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.gpus import GPUS
from tests.support import h100_plan, meta

CASES = [case for suite in SUITES.values() for case in suite[::4]]  # Each new weight takes a tenth of a second.
ONLY_WHERE_THEY_APPLY = {"reduction", "memory_order", "on_chip_splits", "whole_waves", "tensormap_update"}
ONLY_WHERE_THEY_APPLY |= {"warps", "precision"}
RING_FIELDS = {"stages", "prefetch_gap", "cluster", "swap", "swizzle", "load", "store"}


def plan_of(case, **options):
    return gs.explain(gs.matmul, *case.operands("meta"), gpu="h100", **options).plans[0]


def test_a_plans_schedule_is_complete_and_gives_the_same_plan():
    for case in CASES:
        plan = plan_of(case)
        unset = {name for name, value in dataclasses.asdict(plan.schedule).items() if value is None}
        assert unset - ONLY_WHERE_THEY_APPLY == (RING_FIELDS if plan.schedule.pipeline == "simt" else set())
        again = plan_of(case, schedule=plan.schedule)
        assert (again.schedule, again.launches) == (plan.schedule, plan.launches)


@pytest.mark.parametrize("invariant", [False, True])
def test_the_planner_keeps_to_its_limits(invariant):
    with gs.batch_invariant(invariant):
        for case in [*CASES, *random_cases(40, seed=1, most_bytes=2**50)]:
            plan = plan_of(case)
            assert plan.schedule.reduction != "atomic"
            assert all(launch.shared_bytes <= GPUS["h100"].shared_bytes for launch in plan.launches)
            assert plan.workspace_bytes < 64 * 2**20 or any(plan.config.padded)
            assert plan.estimated_us >= 0.9 * plan.floor_us


def shortcut_plans():
    """Those of the suites, and of epilogues and groups that they lack."""
    x, offsets = meta(300, 256), meta(5, dtype=torch.int32)
    fused = gs.fuse(lambda x, w, row, column, one: ((h := x @ w.T * row + column + one), h > 0, h.sum(0), h.amax(1)))
    reports = [
        case.explained(case.operands("meta"), None, "h100") for suite in ALL_SUITES.values() for case in suite[::9]
    ]
    reports += [
        gs.explain(fused, x, meta(77, 256), meta(77), meta(300, 1), meta(1, 1), gpu="h100"),
        gs.explain(gs.matmul, x, x.T, c=meta(300, 300).T, beta=2, out_dtype="fp8_group", gpu="h100"),
        gs.explain(gs.grouped_matmul, x, meta(5, 256, 72), bias=meta(5, 72), offsets=offsets, gpu="h100"),
        gs.explain(gs.grouped_matmul, x.T, x, offsets=offsets, gpu="h100"),
        gs.explain(gs.grouped_matmul, [x, x[:7], x[:, :0]], [x.T, x.T, x.T[:0]], gpu="h100"),
    ]
    return [plan for report in reports for plan in report.plans]


def test_the_planners_shortcuts_give_what_the_long_ways_do():
    for plan in shortcut_plans():
        assert both_traits_of(plan.gemm) == (traits_of(plan.gemm), traits_of(plan.gemm.transposed))
        assert vars(plan.schedule) == vars(dataclasses.replace(plan.schedule))
        assert Extent.of(plan.gemm).transposed == Extent.of(plan.gemm.transposed)


def test_large_aligned_products_need_no_workspace():
    assert [plan_of(case).workspace_bytes for case in SUITES["large"]] == [0] * len(SUITES["large"])


@pytest.mark.parametrize("shape", [(6144, 3712, 4736), (2944, 12672, 19072), (8192, 4096, 14336)])
def test_a_large_product_with_a_long_k_gets_a_tile_that_loads_little(shape):
    m, n, _ = h100_plan(*shape).schedule.tile
    assert m * n / (m + n) > 75  # 128 by 128 has 64, and under sustained load takes up to a third longer.


def test_a_producer_that_loads_single_elements_keeps_registers_for_them():
    case = ListCase(32, 2048, 1)
    threads = case.explained(case.operands("meta"), None, "h100").plans[0].config.threads
    assert (threads.producer_registers or threads.consumer_registers) >= 120


@pytest.mark.parametrize("shape", [(64, 64, 65536), (256, 256, 16384), (16, 256, 7168)])
def test_a_deep_product_is_split_over_many_sms(shape):
    assert h100_plan(*shape).schedule.split_k >= 4


@pytest.mark.parametrize("reserved", [1, 16, 131])
def test_reserved_sms_stay_free(reserved):
    with gs.reserve_sms(reserved):
        plans = list(map(plan_of, CASES[::3]))
    assert all(launch.blocks <= 132 - reserved for plan in plans for launch in plan.launches)
    assert all(launch.cluster_blocks == 1 for plan in plans for launch in plan.launches)
    assert not any(plan.mode.dependent_launch for plan in plans)
    assert h100_plan(8192, 8192, 8192).mode.dependent_launch


def test_a_schedule_cannot_take_reserved_sms():
    with gs.reserve_sms(16):
        for fields in ({"blocks": 132}, {"distribution": "tile"}):
            with pytest.raises(gs.ScheduleError, match=r"reserve_sms\(16\)"):
                h100_plan(8192, 8192, 512, schedule=gs.Schedule(**fields))
    with gs.reserve_sms(132), pytest.raises(ValueError, match="leaves none"):
        h100_plan(8, 8, 8)


@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (16, 64, 128)},
        {"tile": (192, 136, 32)},
        {"warp_tile": (128, 40)},
        {"warp_tile": (8, 64)},
        {"pipeline": "pingpong"},
        {"stages": 20},
        {"prefetch_gap": 3},
        {"cluster": (2, 2)},
        {"swap": True},
        {"blocks": 7},
        {"distribution": "stream_k"},
        {"raster": "column", "swizzle": 3},
        {"split_k": 37},
        {"split_k": 5, "distribution": "persistent"},
        {"reduction": "local", "split_k": 7, "tile": (128, 128, 64)},
        {"reduction": "cluster", "on_chip_splits": 5},
        {"whole_waves": 1},
        {"load": "threads"},
        {"store": "direct"},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(1, 4096, 4096), (4096, 4096, 4096)])
def test_the_planner_fills_in_around_any_field(shape, fields):
    assert dataclasses.asdict(h100_plan(*shape, schedule=gs.Schedule(**fields)).schedule).items() >= fields.items()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile": (128, 128)}, r"tile=\(128, 128\) must be positive integers \(m, n, k\)"),
        ({"stages": 0}, "stages=0 must be an integer from 1"),
        ({"split_k": True}, "split_k=True"),
        ({"swap": 1}, "swap=1 must be True or False"),
        ({"pipeline": "fast"}, "pipeline='fast' must be one of 'cooperative'"),
        ({"tile": (100, 100, 64)}, "multiple of 64"),
        ({"tile": (64, 64, 24)}, "its k to be a multiple of 16"),
        ({"tile": (64, 512, 64)}, "up to 256"),
        ({"tile": (256, 256, 64), "stages": 4}, r"needs 25\d KiB of shared memory and the H100 has 227; use stages=3"),
        ({"tile": (256, 256, 64)}, "registers"),
        ({"tile": (128, 256, 64), "pipeline": "pingpong"}, "registers"),
        ({"tile": (128, 128, 64), "warp_tile": (64, 48)}, "must divide"),
        ({"tile": (256, 128, 64), "warp_tile": (64, 64)}, "at most 4"),
        ({"stages": 2, "prefetch_gap": 2}, "less than stages"),
        ({"cluster": (3, 1)}, r"cluster=\(3, 1\) must have sides of 1, 2 or 4"),
        ({"cluster": (2, 1), "blocks": 7}, "multiple of the cluster's 2"),
        ({"cluster": (2, 2), "load": "threads"}, "multicasts"),
        ({"distribution": "tile", "blocks": 1}, "use distribution='persistent'"),
        ({"distribution": "stream_k", "split_k": 2}, "split_k=2 needs distribution="),
        ({"distribution": "tile", "reduction": "tree"}, "needs distribution='stream_k'"),
        ({"distribution": "persistent", "reduction": "cluster"}, "needs distribution='tile'"),
        ({"reduction": "cluster", "on_chip_splits": 9}, "at most 8"),
        ({"reduction": "local", "pipeline": "pingpong"}, "cannot be 'pingpong'"),
        ({"reduction": "serial", "split_k": 3, "blocks": 4}, "multiple of 3"),
        ({"memory_order": "release"}, "needs reduction='atomic'"),
        ({"tensormap_update": "shared"}, "grouped"),
        ({"store": "tma"}, "multiples of 16 bytes"),
        ({"warps": 4}, "warps is for backend='triton'"),
    ],
    ids=str,
)
def test_a_schedule_that_cannot_run_names_the_limit(fields, message):
    with pytest.raises(gs.ScheduleError, match=message):
        h100_plan(1024, 1001, 1024, schedule=gs.Schedule(**fields))


def test_a_schedule_is_a_frozen_value():
    schedule = gs.Schedule(tile=[64, 64, 64], swap=False)
    assert {schedule: 1}[pickle.loads(pickle.dumps(gs.Schedule(swap=False, tile=(64, 64, 64))))] == 1
    assert repr(dataclasses.replace(schedule, stages=2)) == "Schedule(tile=(64, 64, 64), stages=2, swap=False)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.stages = 3


@pytest.mark.parametrize(
    ("gpu", "dtype", "backend"),
    [("h100", torch.float16, "hopper"), ("a100", torch.bfloat16, "triton"), ("h100", torch.float32, "hopper")],
)
def test_the_back_end_follows_the_gpu_and_the_dtype(gpu, dtype, backend):
    report = gs.explain(gs.linear, meta(8, 8, dtype=dtype), weight=meta(8, 8, dtype=dtype), gpu=gpu)
    assert report.plans[0].schedule.backend == backend


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_explain_says_why_the_reference_runs(gpu):
    report = gs.explain(gs.linear, meta(8, 8, dtype=torch.float64), meta(8, 8, dtype=torch.float64), gpu=gpu)
    assert report.plans[0].schedule.backend == "reference"
    assert "float64" in str(report)


def test_explain_refuses_what_it_does_not_know():
    with pytest.raises(ValueError, match="gpu='v100' is unknown"):
        gs.explain(gs.matmul, meta(8, 8), meta(8, 8), gpu="v100")
    with pytest.raises(TypeError, match="op must be"):
        gs.explain(torch.matmul, meta(8, 8), meta(8, 8))


def test_planning_leaves_no_cycle_that_holds_the_caller():
    """What only the garbage collector frees may be freed during a capture, which a CUDA graph does not survive."""

    def caller():
        local = meta(3)
        h100_plan(100, 200, 3000, schedule=gs.Schedule(swizzle=41, load="threads"))
        return weakref.ref(local)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
