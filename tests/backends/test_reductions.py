"""Every way of sharing K gives the whole sum, and runs the epilogue on it once."""

import pytest
import torch

import gemmsmith as gs
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from tests.simulator import SimulatedDevice
from tests.support import assert_exact_product, exact, relative_error

SMALL = {"tile": (64, 64, 64), "swap": False, "cluster": (1, 1), "stages": 3}
DETERMINISTIC = [name for name in SPLIT_REDUCTIONS + STREAM_REDUCTIONS if name != "atomic"]


def sharing(reduction, count, **fields):
    """`count` splits, or as many Stream-K blocks."""
    fields = SMALL | fields
    if reduction in STREAM_REDUCTIONS:
        return gs.Schedule(**fields, reduction=reduction, blocks=count * fields["cluster"][0] * fields["cluster"][1])
    return gs.Schedule(**fields, reduction=reduction, split_k=count)


@pytest.mark.parametrize("count", [1, 3, 7, 19])
@pytest.mark.parametrize("reduction", SPLIT_REDUCTIONS + STREAM_REDUCTIONS)
def test_the_epilogue_runs_once_whatever_the_split(kernels, reduction, count):
    for k in (0, 70, 1000):  # No steps, fewer than the splits, and more than the ring holds.
        a, b = kernels.operands(37, 72, k)
        terms = {"bias": kernels.integers(72), "c": kernels.integers(37, 72), "beta": 2, "activation": "relu"}
        assert_exact_product(kernels, a, b, schedule=sharing(reduction, count), **terms)


@pytest.mark.parametrize("reduction", SPLIT_REDUCTIONS + STREAM_REDUCTIONS)
@pytest.mark.parametrize(
    ("layout", "dtype", "fields"),
    [
        ("NT", torch.bfloat16, {"tile": (128, 48, 32), "cluster": (2, 1)}),
        ("TT", torch.float16, {"tile": (8, 64, 128), "swap": True, "pipeline": "unspecialized", "store": "direct"}),
        ("NN", torch.float32, {"tile": (64, 32, 64), "load": "threads", "store": "threads"}),
    ],
    ids=["multicast", "swapped", "threads"],
)
def test_a_reduction_combines_with_the_other_parts(kernels, reduction, layout, dtype, fields):
    a, b = kernels.operands(140, 70, 451, layout, batch=(2,))
    assert_exact_product(
        kernels, a, b, schedule=sharing(reduction, 5, **fields), dtype=dtype, bias=kernels.integers(70)
    )


@pytest.mark.parametrize("reduction", ["atomic", "buffers", "counted", "last_arrival", "serial", "linear", "tree"])
def test_persistent_pingpong_blocks_share_many_tiles(kernels, reduction):
    a, b = kernels.operands(200, 190, 300)
    splits = {} if reduction in STREAM_REDUCTIONS else {"split_k": 3, "distribution": "persistent"}
    schedule = gs.Schedule(**SMALL | {"pipeline": "pingpong"}, reduction=reduction, blocks=9, **splits)
    assert_exact_product(kernels, a, b, schedule=schedule)


@pytest.mark.parametrize("whole_waves", [0, 1, 2, 9])
@pytest.mark.parametrize("reduction", STREAM_REDUCTIONS)
def test_stream_k_shares_what_the_whole_waves_leave(kernels, reduction, whole_waves):
    a, b = kernels.operands(250, 190, 400)
    assert_exact_product(kernels, a, b, schedule=sharing(reduction, 5, whole_waves=whole_waves))


@pytest.mark.parametrize("order", ["relaxed", "release", "acquire", "acq_rel"])
def test_atomics_sum_in_every_memory_order(kernels, order):
    a, b = kernels.operands(70, 70, 640)
    assert_exact_product(kernels, a, b, schedule=sharing("atomic", 4, memory_order=order), dtype=torch.bfloat16)


@pytest.mark.parametrize("reduction", DETERMINISTIC)
def test_the_bits_do_not_depend_on_who_arrives_first(kernels, reduction):
    a, b = kernels.normal(60, 2000), kernels.normal(50, 2000).T
    schedule = sharing(reduction, 19)
    runs = 200 if kernels.device == "cuda" else 4
    first, *others = (gs.matmul(a, b, out_dtype=torch.float32, schedule=schedule) for _ in range(runs))
    assert relative_error(first, exact(a, b)) < 1e-5
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("reduction", SPLIT_REDUCTIONS + STREAM_REDUCTIONS)
def test_any_warpgroup_may_lag_by_any_time(simulated, reduction, monkeypatch):
    a, b = simulated.operands(260, 50, 151, "NT")
    schedule = sharing(reduction, 5, tile=(128, 48, 32), cluster=(2, 1))
    for warpgroup in range(3):
        monkeypatch.setattr(SimulatedDevice, "laggards", 1 << warpgroup)
        assert_exact_product(simulated, a, b, schedule=schedule, dtype=torch.bfloat16, bias=simulated.integers(50))
