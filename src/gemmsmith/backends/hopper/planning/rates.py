"""The constants of the cost model, which tools/fit_costs.py fits to races on an H100."""

from functools import lru_cache
from typing import NamedTuple

from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.gpus import GPUS, Gpu


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    # Starting.
    launch: float = 0.0188
    multicast_block: float = 0.104
    late_start: float = 0.392  # With no room to start beside the kernel before,
    crowded_start: float = 0.175  # and further for large clusters, which wait for room in one part of the GPU.
    first_step: float = 0.196  # How much of a step passes before the ring is in full swing.
    copy_launch: float = 2.72

    # A step on one SM.
    step: float = 0.0235
    swapped: float = 0.00855  # Extra cost of a step under `swap`,
    thread_loads: float = 0.145  # and where threads load.
    sm_flops: float = 6.43e6
    sm_shared_bytes: float = 2.97e5
    sm_load_bytes: float = 9.04e4
    load_latency: float = 0.924
    narrow_lines: float = 0.367  # These five are extra costs of loading: lines of 64 bytes rather than 128,
    straddling_lines: float = 0.116  # lines that lie across two of L2's,
    partial_panel: float = 0.284  # a tile that ends inside a panel,
    skewed_lines: float = 0.684  # lines that may start inside a sector,
    cut_lines: float = 1.01  # and lines that all end at the operand's edge.

    # FP8 steps.
    fp8_stage: float = 0.13  # Loading a stage takes this long,
    scaled_stage: float = 0.18  # or this with scales,
    fp8_loading: float = 0.4  # plus this much of what its bytes would take in a 16-bit step.
    promotion: float = 0.00067  # For each column, in a round of 64 rows by 128 of K.
    column_scales: float = 2.44  # How much longer promotion takes with them.
    promotion_gaps: float = 0.13  # Idle time of the tensor cores with fewer than three warpgroups,
    scaling_gaps: float = 0.05  # and with scales, however many there are.

    # Mixed-input steps: for such a round, and scaling for each column.
    e2m1_decoding: float = 0.114
    fp8_decoding: float = 0.184
    row_scaling: float = 3.75e-05
    round_latency: float = 0.102
    exposed_share: float = 0.554  # Of the tensor cores' time, that nothing else overlaps.
    mixed_input_crowding: float = 0.635  # How much of a further wave it costs to put two blocks on an SM.

    # What all SMs share.
    l2_bytes: float = 6.14e6
    hot_readers: float = 4.32  # Clusters that read the same bytes, before those count as hot.
    hot_share: float = 0.196  # What hot bytes cost of L2's bandwidth, and what multicast ones do.
    hot_multicast_share: float = 0.537
    packing: float = 0.528  # How far clusters crowd into a part of the GPU, and so of L2's bandwidth.
    sparse_fetch: float = 0.125  # The power of a grid's sparseness that device memory takes longer by.
    short_runs: float = 0.102  # Extra cost to device memory of an operand that is read 128 bytes at a time.
    later_waves: float = 1.47  # How much of the operands further waves fetch again,
    stream_reader: float = 0.0725  # and Stream-K's workers do, from being at several depths.
    sustained_flops: float = 1.06e9  # These two add up to the power limit.
    sustained_l2_bytes: float = 5.74e7

    # Groups.
    group_tile: float = 1.54  # Finding a tile among them.
    ragged_reader: float = 0.0987  # Extra cost of a group's weights for each further tile of its rows.
    ragged_multicast: float = 0.0626  # Extra cost of blocks that keep in step through uneven tiles.

    # The epilogue.
    tile: float = 0.7
    sm_instructions: float = 4.3e4
    sm_store_bytes: float = 3.51e4
    narrow_store: float = 0.304  # The power of a line's shortness that a store takes longer by.
    direct_store: float = 3.95  # These two are over a store by TMA.
    thread_store: float = 1.61
    unhidden_share: float = 0.264  # Of an epilogue that runs beside the other team's main loop,
    paired_share: float = 0.658  # and of one that runs beside a second block.

    # Reductions.
    cluster_sum: float = 0.357
    cluster_block: float = 0.0923
    sm_exchange_bytes: float = 2.32e4
    second_kernel: float = 2.46
    summed_slice: float = 0.0133
    counter: float = 1.18
    workspace_bytes: float = 1.88e6
    sm_workspace_bytes: float = 4.38e4
    stream_step: float = 0.0207  # Extra cost of a step under Stream-K.
    stream_hop: float = 0.356
    stream_bytes: float = 2.91e6
    sm_stream_bytes: float = 4.69e4

    # These are estimates from a few races, which no fit has had yet.
    column_gaps: float = 0.36  # Idle time of the tensor cores in an FP8 step that has a scale for each column.
    ring_filling: float = 5e5  # The bytes of a mixed-input ring that delay its first stage by a microsecond.
    last_wave: float = 1.0  # How much of a thin last wave's time overlaps nothing.
    wide_stream_step: float = 0.05  # Further cost of a step under Stream-K, on a cluster of four.


RATES = Rates()


def slowest(*times: Numbers) -> Numbers:
    """Returns a little more than the longest time, because limits that are close never overlap perfectly."""
    total = 0.0
    for time in times:
        time = time * time
        time = time * time
        total = total + time * time
    return ((total**0.5) ** 0.5) ** 0.5  # On an array, several times quicker than other powers.


@lru_cache(maxsize=64)
def rates_of(gpu: Gpu) -> Rates:
    """Scales the rates down for a GPU whose tensor cores are slower than the H100 SXM's, or that has less of its L2."""
    fitted = GPUS["h100"]
    speed = min(1.0, gpu.flops_per_us * fitted.sm_count / (fitted.flops_per_us * gpu.sm_count))
    return RATES._replace(
        sm_flops=RATES.sm_flops * speed,
        sustained_flops=RATES.sustained_flops * speed,
        l2_bytes=RATES.l2_bytes * min(1.0, gpu.l2_bytes / fitted.l2_bytes),
    )
