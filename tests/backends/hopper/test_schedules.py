"""Every field of a schedule takes effect, and none changes the result."""

import dataclasses

import pytest
import torch

import gemmsmith as gs
from tests.simulator import SimulatedDevice
from tests.support import LAYOUTS, assert_exact_product

PLAIN = {
    "tile": (128, 64, 64),
    "swap": False,
    "cluster": (1, 1),
    "pipeline": "cooperative",
    "split_k": 1,
    "distribution": "persistent",
}
CLUSTERS = [(2, 1), (1, 2), (2, 2), (1, 4), (4, 2)]

VARIANTS = [
    *(
        {"tile": tile}
        for tile in [(64, 64, 64), (256, 128, 64), (128, 256, 64), (192, 72, 64), (64, 8, 64), (128, 208, 64)]
    ),
    *({"tile": (64, 64, k)} for k in (16, 32, 48, 128, 256)),
    {"tile": (128, 128, 64), "warp_tile": (128, 64)},
    {"tile": (128, 128, 32), "warp_tile": (64, 64)},
    {"tile": (256, 64, 64), "warp_tile": (256, 64)},
    *({"pipeline": name, "cluster": cluster} for name in ("pingpong", "unspecialized") for cluster in [(1, 1), (2, 2)]),
    {"pipeline": "pingpong", "warp_tile": (64, 64), "blocks": 1},
    {"pipeline": "pingpong", "stages": 2, "blocks": 2},
    *({"stages": stages, "prefetch_gap": gap} for stages, gap in [(1, 0), (2, 1), (3, 0), (4, 3), (9, 1)]),
    {"pipeline": "unspecialized", "stages": 3, "prefetch_gap": 2, "blocks": 3},
    *({"cluster": cluster} for cluster in CLUSTERS),
    {"tile": (64, 72, 64), "cluster": (2, 1)},
    {"tile": (24, 128, 64), "swap": True, "cluster": (1, 2)},
    {"distribution": "tile", "cluster": (2, 1)},
    *({"blocks": blocks} for blocks in (1, 5, 40)),
    *({"raster": raster, "swizzle": swizzle} for raster in ("row", "column") for swizzle in (1, 2, 100)),
    *({"store": store} for store in ("tma", "direct", "threads")),
    {"load": "threads"},
    {"load": "threads", "pipeline": "pingpong"},
    {"load": "threads", "pipeline": "unspecialized"},
]


def label(fields):
    return "-".join(f"{name}={value}" for name, value in fields.items()).replace(" ", "")


@pytest.mark.parametrize("fields", VARIANTS, ids=label)
def test_a_field_is_kept_and_the_result_is_exact(kernels, fields):
    schedule = gs.Schedule(**PLAIN | fields)
    for k in (40, 330):  # Shorter than the ring, and longer.
        a, b = kernels.operands(300, 264, k)
        assert_exact_product(kernels, a, b, schedule=schedule, dtype=torch.bfloat16)
    plan = gs.explain(gs.matmul, a, b, schedule=schedule).plans[0]
    assert dataclasses.asdict(plan.schedule).items() >= (PLAIN | fields).items()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (128, 128, 64), "cluster": (2, 2)},
        {"tile": (64, 40, 32)},
        {"tile": (96, 128, 16), "swap": True, "warp_tile": (48, 128), "cluster": (1, 2)},
        {"tile": (64, 96, 128)},
    ],
    ids=label,
)
def test_every_operand_layout_is_read_in_place(kernels, layout, fields):
    a, b = kernels.operands(203, 171, 157, layout, torch.float16)
    schedule = gs.Schedule(**PLAIN | fields)
    assert_exact_product(kernels, a, b, schedule=schedule)
    assert gs.explain(gs.matmul, a, b, schedule=schedule).plans[0].workspace_bytes == 0


@pytest.mark.parametrize("store", ["tma", "direct", "threads"])
@pytest.mark.parametrize("row_major", [True, False])
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float16, 128), (torch.bfloat16, 24), (torch.float32, 64), (torch.float32, 48)]
)
def test_every_store_writes_every_output(kernels, store, row_major, dtype, width):
    a, b = kernels.operands(136, 152, 64, batch=(2,))
    schedule = gs.Schedule(**PLAIN | {"tile": (128, width, 64), "store": store})
    assert_exact_product(kernels, a, b, schedule=schedule, dtype=dtype, row_major=row_major)


@pytest.mark.parametrize("load", ["tma", "threads"])
@pytest.mark.parametrize(("layout", "multiple", "offset"), [("TN", 1, 0), ("NT", 8, 1), ("TT", 2, 0), ("NN", 8, 4)])
def test_what_tma_cannot_address_is_loaded_and_stored_another_way(kernels, load, layout, multiple, offset):
    a, b = kernels.operands(133, 77, 201, layout, batch=(2,), multiple=multiple, offset=offset)
    schedule = gs.Schedule(**PLAIN | {"load": load})
    assert_exact_product(kernels, a, b, schedule=schedule, dtype=torch.bfloat16, multiple=multiple, offset=offset)


def test_one_operand_is_multicast_while_threads_load_the_other(kernels):
    a, b = kernels.operands(260, 64, 199, multiple=1, offset=1)[0], kernels.operands(260, 136, 199)[1]
    assert_exact_product(kernels, a, b, schedule=gs.Schedule(**PLAIN | {"load": "threads", "cluster": (2, 1)}))


@pytest.mark.parametrize(
    "fields", [{}, {"swap": True, "tile": (40, 128, 64)}, {"pipeline": "pingpong", "store": "direct"}], ids=label
)
def test_the_epilogue_reads_vectors_and_matrices_of_any_stride(kernels, fields):
    a, b = kernels.operands(300, 150, 72, batch=(2,))
    bias, c = kernels.integers(2, 1, 301)[..., 1::2], kernels.integers(150, 300, dtype=torch.float32).T
    schedule = gs.Schedule(**PLAIN | {"blocks": 2} | fields)
    assert_exact_product(kernels, a, b, schedule=schedule, bias=bias, c=c, alpha=2, beta=-3, activation="relu")


@pytest.mark.parametrize("k", [201, 207, 209])
def test_threads_read_nothing_past_an_operand_that_ends_inside_a_word(simulated, k, monkeypatch):
    a, b = simulated.integers(33, k), simulated.integers(24, k)
    monkeypatch.setattr(SimulatedDevice, "forbidden_address", a.data_ptr() + a.nbytes)
    assert_exact_product(simulated, a, b.T, schedule=gs.Schedule(**PLAIN | {"load": "threads"}))
