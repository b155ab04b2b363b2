"""Each card of an architecture is planned for at its own rates."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.hopper.planning.cost.rates import RATES, rates_of
from gemmsmith.planning.gpus import GPUS, MIB, described, in_green_context
from gemmsmith.planning.plan import Mode
from tests.support import h100_plan


def hopper(name, sms, l2_mib, memory_mhz, bus_bits):
    properties = SimpleNamespace(
        name=f"NVIDIA {name}", multi_processor_count=sms, L2_cache_size=l2_mib * MIB,
        memory_clock_rate=1000 * memory_mhz, memory_bus_width=bus_bits,
    )  # fmt: skip
    return described("sm_90", properties)


def test_the_measured_cards_keep_their_measured_rates():
    assert hopper("H100 80GB HBM3", 132, 50, 2619, 5120) == GPUS["h100"]
    assert hopper("H200", 132, 60, 3201, 6016) == hopper("H200", 132, 60, 3201, 6144) == GPUS["h200"]
    assert rates_of(GPUS["h100"]) == rates_of(GPUS["h200"]) == RATES


@pytest.mark.gpu
def test_a_real_card_that_was_measured_keeps_its_rates():
    key = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}.get(torch.cuda.get_device_name(0))
    if not key:
        pytest.skip("needs an H100 SXM or an H200")
    gpu = backends.gpu_of(torch.device("cuda", 0))
    assert (gpu.bytes_per_us, gpu.flops_per_us, rates_of(gpu)) == (GPUS[key].bytes_per_us, 8e8, RATES)


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize(
    ("card", "tflops", "terabytes"),  # The data sheet's.
    [
        (("H20", 78, 60, 2619, 6144), 148, 4.0),
        (("H100 PCIe", 114, 50, 1593, 5120), 756, 2.0),
        (("H100 80GB HBM3 MIG 1g.10gb", 16, 6, 2619, 640), 989 * 16 / 132, 3.35 / 8),
    ],
)
def test_another_card_gets_its_own_rates_and_estimates_follow_them(card, tflops, terabytes, backend):
    gpu = hopper(*card)
    assert 0.75 < gpu.flops_per_us / (tflops * 1e6) < 0.95 and 0.85 < gpu.bytes_per_us / (terabytes * 1e6) < 0.95
    for m in (16, 8192):
        plan = backends.best_plan(h100_plan(m, 8192, 8192).gemm, gpu, gs.Schedule(backend=backend), Mode())
        assert 0.7 < plan.estimated_us / plan.floor_us < 2


def test_a_context_without_room_for_clusters_gets_none():
    gpu = replace(in_green_context(GPUS["h100"], 8), resident_clusters=(8, *[0] * 7))
    gemm = h100_plan(4096, 4096, 4096).gemm
    plan = backends.best_plan(gemm, gpu, gs.Schedule(), Mode())
    assert plan.launches[0].cluster_blocks == 1 and "on H100 (green context of 8 SMs)" in str(plan)
    with pytest.raises(gs.ScheduleError, match="does not fit on the SMs of this context"):
        backends.best_plan(gemm, gpu, gs.Schedule(cluster=(2, 1)), Mode())
