"""The kernel of plain multiply-adds, for tiny products and thin ones."""

import pytest
import torch

import gemmsmith as gs
from gemmsmith import Schedule
from tests.support import LAYOUTS, assert_exact_product, assert_same, exact, meta


@pytest.fixture(params=["simulated", pytest.param("hopper", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


def simt(**fields):
    return Schedule(pipeline="simt", **fields)


def plan_of(a, b, **options):
    return gs.explain(gs.matmul, a, b, gpu="h100", **options).plans[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("batches", "m", "n", "k"),
    [(300, 3, 3, 3), (70, 9, 1, 4), (19, 16, 16, 16), (3, 70, 37, 2), (1, 1, 1, 9001), (2, 1, 131, 517)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_layout_and_alignment(device, dtype, batches, m, n, k, layout):
    a, b = device.operands(m, n, k, layout, dtype, (batches,), multiple=1, offset=1)
    assert_exact_product(device, a, b, schedule=simt(), row_major=layout[1] == "N", multiple=1, offset=1)


@pytest.mark.parametrize(("layout", "splits"), [("TN", 1), ("TN", 5), ("TT", 3), ("NT", 1), ("NT", 2)])
@pytest.mark.parametrize("tile", [(2, 4, 1), (2, 4, 256), (4, 16, 32), (8, 8, 4), (2, 64, 16)])
def test_any_deal_of_threads_with_any_splits(device, tile, splits, layout):
    a, b = device.operands(3, 13, 301, layout, torch.float16, (2,))
    assert_exact_product(device, a, b, schedule=simt(tile=tile, warp_tile=(2, 4), split_k=splits, raster="row"))


@pytest.mark.parametrize("raster", ["row", "column"])
def test_broadcast_batches_with_a_whole_epilogue(device, raster):
    a, b = device.integers(3, 1, 5, 12)[..., ::2], device.integers(7, 6, 9)
    terms = {"bias": device.integers(9), "c": device.integers(3, 1, 5, 9), "alpha": 2, "beta": -1, "activation": "relu"}
    assert_exact_product(device, a, b, schedule=simt(raster=raster), dtype=torch.bfloat16, **terms)


@pytest.mark.parametrize("warp_tile", [(3, 5), (6, 4)])
def test_a_threads_tile_need_be_no_power_of_two(device, warp_tile):
    assert_exact_product(device, *device.operands(23, 17, 40, batch=(9,)), schedule=simt(warp_tile=warp_tile))


def test_masks_and_several_results(device):
    def function(a, b, mask):
        z = a @ b
        return torch.where(mask, z, 1), z > 0

    a, b, mask = device.integers(50, 3, 4), device.integers(50, 4, 2), device.integers(50, 3, 2) > 0
    fused = gs.fuse(function, schedule=simt())
    for result, expected in zip(fused(a, b, mask), function(a.double(), b.double(), mask), strict=True):
        assert_same(result, expected)


def test_an_infinity_stays_in_its_own_row_and_product(device):
    a, b = device.operands(3, 3, 3, batch=(5,))
    a[4, 2, 2] = b[0, 2, 2] = torch.inf
    assert_same(gs.matmul(a, b, schedule=simt()), exact(a, b))


@pytest.mark.gpu
def test_dependent_launch_waits_for_the_product_before(hopper):
    turn, x = torch.eye(3, device="cuda").roll(1, 0), hopper.integers(200_000, 3, 3, dtype=torch.float32)
    result = x
    for _ in range(30):
        result = gs.matmul(turn, result, schedule=simt())
    assert_same(result, x.double())


def test_an_empty_sum_is_zero(device):
    assert_exact_product(device, *device.operands(3, 3, 0, batch=(5,)), schedule=simt())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("a", "b"),
    [((8192, 9, 4), (8192, 4, 1)), ((10**6, 3, 3), (10**6, 3, 3)), ((10**6,), (10**6,)), ((4097, 4097), (4097,))],
)
def test_tiny_and_thin_products_take_it_and_their_schedule_names_the_same_plan(a, b, dtype):
    operands = meta(*a, dtype=dtype), meta(*b, dtype=dtype)
    plan = plan_of(*operands)
    assert plan.schedule.pipeline == "simt" and len(plan.launches) == 1
    assert plan_of(*operands, schedule=plan.schedule).choice == plan.choice
    with gs.batch_invariant():
        assert plan_of(*operands).schedule.pipeline != "simt"


def test_a_models_own_weights_stay_on_the_tensor_cores():
    assert plan_of(meta(1, 4096), meta(4096, 4096).T).schedule.pipeline != "simt"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stages": 2}, "cannot honour stages=2"),
        ({"reduction": "atomic"}, "use 'last_arrival'"),
        ({"warp_tile": (8, 1)}, "sides of at most 6"),
        ({"tile": (12, 4, 1)}, "powers of two"),
        ({"tile": (64, 64, 2)}, "at most 256 threads"),
        ({"tile": (1, 1, 256), "split_k": 2**21 + 2}, "past 2"),
        ({"precision": "tf32"}, "use 'ieee'"),
    ],
)
def test_what_it_cannot_keep_is_refused(fields, message):
    with pytest.raises(gs.ScheduleError, match=message):
        plan_of(meta(8, 8, dtype=torch.float32), meta(8, 8, dtype=torch.float32), schedule=simt(**fields))


def test_it_is_refused_under_batch_invariance_and_for_quantised_operands():
    with gs.batch_invariant(), pytest.raises(gs.ScheduleError, match="batch_invariant"):
        plan_of(meta(8, 8), meta(8, 8), schedule=simt())
    with pytest.raises(gs.ScheduleError, match="no quantised tensor"):
        plan_of(meta(8, 128), gs.quantize(meta(128, 128), "fp8_block").T, schedule=simt())
