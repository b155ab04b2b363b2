"""The three main loops of fp32 operands: what they compute exactly, how far they err, and which one a product gets."""

import math
from dataclasses import replace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import Schedule
from gemmsmith.planning.gpus import GPUS
from tests.support import (
    LAYOUTS,
    assert_exact_groups,
    assert_exact_product,
    assert_same,
    ends,
    exact,
    fp32_precision,
    meta,
    relative_error,
)

FP32 = torch.float32
PRECISIONS = ("split", "tf32", "ieee")
LARGEST = torch.finfo(FP32).max


@pytest.fixture(params=["simulated", pytest.param("hopper", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def tf32_allowed():
    with fp32_precision("tf32"):
        yield


def on_hopper(precision, **fields):
    return Schedule(backend="hopper", precision=precision, **{"pipeline": "cooperative"} | fields)


def widen(tensor, precision):
    """Gives small integers as many bits as the precision keeps, in a few places so that sums stay exact."""
    large = 2**9 + 1 if precision == "tf32" else 2**17 + 2**9 + 1
    return tensor.mul_(torch.where(torch.rand(tensor.shape, device=tensor.device) < 0.03, large, 1))


def plan_of(m, n, k, **options):
    return gs.explain(gs.matmul, meta(m, k, dtype=FP32), meta(n, k, dtype=FP32).T, gpu="h100", **options).plans[0]


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_layout_is_exact_on_integers(device, precision, layout, swap):
    schedule = on_hopper(precision, swap=swap, tile=(40, 64, 32) if swap else (64, 40, 32))
    for side in (0, 1):
        operands = device.operands(70, 75, 100, layout, FP32)
        widen(operands[side], precision)
        assert_exact_product(device, *operands, schedule=schedule)


def test_the_middle_parts_meet(device):
    a, b = (operand * 257 for operand in device.operands(64, 24, 16, dtype=FP32))
    assert_exact_product(device, a, b, schedule=on_hopper("split"))


SCHEDULES = [
    {"tile": (128, 48, 64), "stages": 1},
    {"tile": (128, 64, 32), "warp_tile": (128, 32), "stages": 2},
    {"tile": (64, 32, 32), "pipeline": "pingpong", "stages": 3, "blocks": 2},
    {"tile": (64, 32, 32), "cluster": (2, 2), "stages": 4},
    {"tile": (64, 16, 32), "reduction": "local", "split_k": 2},
    {"tile": (64, 16, 32), "reduction": "cluster", "split_k": 3},
    {"tile": (64, 16, 32), "reduction": "buffers", "split_k": 9},
    {"tile": (64, 24, 32), "reduction": "tree", "blocks": 5},
    {"tile": (64, 24, 32), "load": "threads"},
]


@pytest.mark.parametrize("fields", SCHEDULES, ids=str)
@pytest.mark.parametrize(("precision", "layout"), [("split", "TN"), ("tf32", "NT"), ("ieee", "TT")])
def test_every_part_of_the_skeleton_runs_them(device, precision, layout, fields):
    a, b = device.operands(140, 72, 200, layout, FP32)
    bias = device.integers(72, dtype=FP32)
    assert_exact_product(device, a, widen(b, precision), bias=bias, schedule=on_hopper(precision, **fields))


@pytest.mark.parametrize(("depth", "load"), [(8, "tma"), (24, "tma"), (24, "threads"), (16, "threads")])
@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_ieee_takes_shallow_tiles(device, layout, depth, load):
    a, b = device.operands(140, 44, 61, layout, FP32)
    assert_exact_product(device, a, b, schedule=on_hopper("ieee", tile=(128, 24, depth), load=load))


@pytest.mark.parametrize("load", ["tma", "threads"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_needs_to_be_aligned(device, precision, load):
    a, b = device.operands(37, 29, 90, "TT", FP32, batch=(2,), multiple=1, offset=1)
    schedule = on_hopper(precision, load=load, tile=(64, 32, 32))
    assert_exact_product(device, widen(a, precision)[..., ::2], b[:, ::2], schedule=schedule, multiple=1, offset=1)


@pytest.mark.parametrize("form", ["rows", "depth", "list"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_groups(device, precision, form):
    schedule, offsets = on_hopper(precision, tile=(64, 32, 32)), ends(device, 5, 0, 70, 33)
    if form == "rows":
        a, b = device.integers(110, 72, dtype=FP32), device.integers(4, 72, 40, dtype=FP32)
        assert_exact_groups(device, widen(a, precision), b, offsets, schedule=schedule)
    elif form == "depth":
        a, b = device.operands(72, 40, 110, "NT", FP32)
        assert_exact_groups(device, a, widen(b, precision), offsets, schedule=schedule)
    else:
        a, b = zip(*(device.operands(*sizes, dtype=FP32) for sizes in [(70, 40, 72), (9, 64, 140)]), strict=True)
        results = gs.grouped_matmul([widen(one, precision) for one in a], list(b), schedule=schedule)
        for result, *operands in zip(results, a, b, strict=True):
            assert_same(result, exact(*operands))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_two_products_and_a_sum_of_products_each_fuse(device, precision, swap):
    schedule = on_hopper(precision, swap=swap, tile=(64, 64, 32))
    x, y = widen(device.integers(70, 72, dtype=FP32), precision), device.integers(70, 72, dtype=FP32)
    u, v = (device.integers(40, 72, dtype=FP32) for _ in range(2))
    for function in (lambda x, y, u, v: (x @ u.T).relu() - x @ v.T, lambda x, y, u, v: x @ u.T + y @ v.T):
        fused = gs.fuse(function, schedule=schedule)
        assert [plan.gemm.precision for plan in gs.explain(fused, x, y, u, v).plans] == [precision]
        assert_same(fused(x, y, u, v), function(*(tensor.double() for tensor in (x, y, u, v))))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("precision", ["split", "ieee"])
def test_infinities_and_nans_come_out_as_in_ieee_arithmetic(device, precision, swap):
    """Each pair of the values meets once, alone in its sum. Some have parts that are zero."""
    values = [0, 1, -1, 1 + 2**-23, -(2 - 2**-23), 0.75, 2**-100, 2**-126, 3e30, LARGEST, -LARGEST]
    values = torch.tensor([*values, math.inf, -math.inf, math.nan], device=device.device)
    a, b = torch.zeros(2, len(values), 40, device=device.device)
    a[:, 35] = b[:, 35] = values
    result = gs.matmul(a, b.T, schedule=on_hopper(precision, swap=swap))
    torch.testing.assert_close(result, values[:, None] * values, rtol=2**-21, atol=2**-126, equal_nan=True)


def test_the_largest_values_do_not_overflow_in_the_split(device):
    a = torch.tensor([[LARGEST, -LARGEST, 0, 0]], device=device.device).repeat(9, 1)
    b = torch.eye(4, device=device.device)
    assert_exact_product(device, a, b, schedule=on_hopper("split"))
    assert_exact_product(device, b, a.T.contiguous(), schedule=on_hopper("split"))


def test_the_split_loses_only_the_bits_under_two_to_the_minus_133(device):
    powers = torch.tensor([-110.0, -120.0, -126.0, -130.0, -140.0], device=device.device, dtype=torch.float64)
    a = torch.zeros(5, 4, device=device.device)
    a[:, 0] = (2 - 2**-23) * 2**powers
    result = gs.matmul(a, torch.eye(4, device=device.device) * 2.0**40, schedule=on_hopper("split"))
    lost = (result.double() * 2.0**-40 - a).abs()
    assert not lost[0].any() and lost.max() < 2.0**-133


@pytest.mark.parametrize("load", ["tma", "threads"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tf32_rounds_its_operands_to_nearest_even(device, layout, load):
    a, b = device.operands(64, 32, 32, layout, FP32)
    for operand in (a, b):  # Of eleven bits and two more, so that a quarter of them are ties.
        operand.copy_(torch.randint(2**12, 2**13, operand.shape) * (torch.rand(operand.shape) < 0.1))
    result = gs.matmul(a, b, schedule=on_hopper("tf32", load=load, swap=False, tile=(64, 32, 32)))
    assert_same(result, exact(a.half(), b.half()))


def drawn(kind, m, n, k, device):
    a, b = torch.randn(m, k, device=device), torch.randn(n, k, device=device)
    if kind == "spread":
        a, b = (one * 2.0 ** torch.randint(-30, 30, one.shape, device=device) for one in (a, b))
    if kind == "cancelling":
        a[:, k // 2 :], b[:, k // 2 :] = a[:, : k // 2] * (1 + 1e-3 * torch.randn_like(a[:, k // 2 :])), -b[:, : k // 2]
    return a, b.T


@pytest.mark.parametrize("kind", ["normal", "spread", "cancelling"])
def test_the_split_errs_less_than_one_chain_of_fp32(device, kind):
    a, b = drawn(kind, 64, 16, 1024, device.device)
    chain = torch.zeros(64, 16, device=device.device)
    for column, row in zip(a.T.double(), b.double(), strict=True):
        chain = (chain + column[:, None] * row).float()
    result = gs.matmul(a, b, schedule=on_hopper("split", split_k=1))
    assert relative_error(result, exact(a, b)) < 0.6 * relative_error(chain, exact(a, b))


@pytest.mark.parametrize("kind", ["normal", "spread", "cancelling"])
@pytest.mark.parametrize("fields", [{"split_k": 1}, {"pipeline": "simt", "tile": (4, 4, 64), "split_k": 2}], ids=str)
def test_ieee_rounds_each_sum_once(device, fields, kind):
    a, b = drawn(kind, 24, 16, 600, device.device)
    wrong = gs.matmul(a, b, schedule=on_hopper("ieee", **fields)) != exact(a, b).float()
    assert wrong.sum() <= 1  # Two sums in fp64 may lie on either side of a tie.


LARGE = [(2048, 2048, 512), (2048, 2048, 4096), (256, 4096, 4096), (64, 4096, 4096), (40, 16384, 1024)]
SHORT_OR_NARROW = [(2048, 2048, 32), (2048, 2048, 128), (16, 768, 768), (64, 3200, 768), (1, 16384, 4096)]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE + SHORT_OR_NARROW)
@pytest.mark.parametrize("kind", ["normal", "spread", "cancelling"])
def test_the_default_errs_no_more_than_cublas(hopper, kind, shape):
    a, b = drawn(kind, *shape, "cuda")
    assert relative_error(gs.matmul(a, b), exact(a, b)) <= relative_error(a @ b, exact(a, b))


@pytest.mark.parametrize("k", [16, 520])
def test_a_row_has_the_same_bits_whatever_m_is(device, k):
    a, b = drawn("normal", 150, 72, k, device.device)
    with gs.batch_invariant():
        whole = gs.matmul(a, b)
        assert torch.equal(gs.matmul(a[140:141], b), whole[140:141])
        for swap in (False, True):
            assert torch.equal(gs.matmul(a[3:12], b, schedule=Schedule(swap=swap)), whole[3:12])


def test_nor_does_a_member_of_a_list_follow_anothers_m(device):
    (a, b), (c, d) = drawn("normal", 600, 64, 16, device.device), drawn("normal", 40, 64, 64, device.device)
    with gs.batch_invariant():
        assert torch.equal(*(gs.grouped_matmul([rows, c], [b, d])[1] for rows in (a[:1], a)))


@pytest.mark.parametrize(
    ("schedule", "setting"), [(None, "ieee"), (Schedule(tile=(64, 64, 16)), "ieee"), (None, "tf32")]
)
def test_warming_covers_a_change_of_precision_or_of_back_end(idle_gpu, schedule, setting):
    def call(tokens):
        gs.linear(meta(tokens, 2048, dtype=FP32), meta(1536, 2048, dtype=FP32), schedule=schedule)

    with fp32_precision(setting):
        with gs.warm(200):
            call(8)
        for tokens in (1, 2, 3, 17, 32, 33, 64, 168, 169, 177, 200):
            call(tokens)
    assert not idle_gpu.missed()


def test_a_cpu_takes_a_schedule_that_only_fp32_can_keep(reference):
    a, b = reference.operands(128, 24, 24, dtype=FP32)
    assert_exact_product(reference, a, b, schedule=Schedule(tile=(128, 24, 8), precision="ieee"))


@pytest.mark.parametrize("k", [48, 1024])
def test_under_batch_invariance_the_main_loop_does_not_depend_on_m(k):
    with gs.batch_invariant():
        plans = [plan_of(m, 256, k) for m in (1, 7, 300, 5000)]
    assert len({(plan.gemm.precision, plan.config.main_loop) for plan in plans}) == 1


def test_the_default_is_the_split_but_for_short_sums_and_small_products():
    long = plan_of(512, 512, 4096)
    assert (long.gemm.precision, long.schedule.precision) == ("split", "split")
    assert "float32 (split)" in str(long) and long.schedule.backend == "hopper"
    assert {plan_of(*shape).gemm.precision for shape in SHORT_OR_NARROW} == {"ieee"}


@pytest.mark.parametrize("name", ["H800", "NVIDIA H20"])
def test_a_hopper_that_is_slow_at_fp64_never_uses_it(name, monkeypatch):
    monkeypatch.setitem(GPUS, "h100", replace(GPUS["h100"], name=name))
    assert plan_of(512, 512, 64).gemm.precision == "split"
    assert plan_of(3, 3, 64).config.sum_bytes == 4
    assert plan_of(512, 512, 64, schedule=Schedule(precision="ieee")).schedule.backend == "triton"


@pytest.mark.parametrize(("m", "precision"), [(16, "ieee"), (48, "split")])
def test_few_rows_read_the_weights_as_they_are(m, precision):
    plan = plan_of(m, 4096, 4096)
    assert plan.gemm.precision == precision and {launch.name for launch in plan.launches} <= {"gemm", "finish"}
    assert plan.workspace_bytes < 4096 * 4096 * 4 // 16


def test_tf32_is_taken_where_it_is_allowed_unless_the_schedule_says_otherwise(tf32_allowed):
    assert plan_of(512, 512, 4096).gemm.precision == "tf32"
    assert plan_of(1, 512, 4096).gemm.precision == plan_of(512, 1, 4096).gemm.precision == "ieee"
    assert [plan_of(512, 512, 4096, schedule=Schedule(precision=one)).gemm.precision for one in PRECISIONS] == [
        *PRECISIONS
    ]


def test_a_repeated_call_follows_the_setting(device):
    a, b = torch.full((64, 40), 1 + 2.0**-14, device=device.device), torch.ones(40, 64, device=device.device)
    for setting, value in [("ieee", 1 + 2**-14), ("tf32", 1), ("ieee", 1 + 2**-14)]:
        with fp32_precision(setting):
            assert (gs.matmul(a, b) == 40 * value).all()


def test_gradients_keep_a_forced_precision(device, tf32_allowed):
    a = torch.full((64, 40), 1 + 2.0**-14, device=device.device)
    b = torch.ones(40, 64, device=device.device, requires_grad=True)
    gs.matmul(a, b, schedule=Schedule(precision="split")).backward(torch.ones(64, 64, device=device.device))
    assert (b.grad == 64 * (1 + 2**-14)).all()


def test_a_precision_means_nothing_to_other_operands():
    operands = meta(256, 256), meta(256, 256)
    plain, asked = (
        gs.explain(gs.matmul, *operands, gpu="h100", schedule=one) for one in (None, Schedule(precision="tf32"))
    )
    assert plain.plans[0].schedule == asked.plans[0].schedule


@pytest.mark.parametrize(
    "schedule", [Schedule(warps=4), Schedule(tile=(32, 32, 16)), Schedule(pipeline="unspecialized")]
)
def test_a_schedule_that_only_triton_can_keep_runs_there(schedule):
    plan = plan_of(512, 512, 4096, schedule=schedule)
    assert (plan.schedule.backend, plan.gemm.precision) == ("triton", "ieee")
    with pytest.raises(gs.ScheduleError):
        plan_of(512, 512, 4096, schedule=replace(schedule, backend="hopper"))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (Schedule(backend="triton", precision="split"), "cannot honour precision='split'"),
        (on_hopper("split", tile=(64, 64, 48)), "k to be a multiple of 32"),
        (on_hopper("split", prefetch_gap=1), "prefetch_gap must be 0"),
        (on_hopper("split", tile=(64, 256, 64), swap=False, warp_tile=(64, 64)), "converts an operand"),
    ],
)
def test_what_cannot_run_is_refused(schedule, message):
    with pytest.raises(gs.ScheduleError, match=message):
        plan_of(512, 512, 4096, schedule=schedule)
