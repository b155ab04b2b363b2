"""The constants of the cost model, which tools/fit_costs.py fits to races on an H100 and an H200."""

from functools import lru_cache
from typing import NamedTuple

from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.gpus import GPUS, Gpu


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    # Starting.
    launch: float = 0.314
    multicast_block: float = 0.0214
    late_start: float = 0.313  # With no room to start beside the kernel before,
    crowded_start: float = 0.131  # and further for large clusters, which wait for room in one part of the GPU.
    first_step: float = 0.57  # How much of a step passes before the ring is in full swing.
    stage_start: float = 0.025  # For each stage of the ring.
    copy_launch: float = 0.845
    copy_slowdown: float = 1.05  # Of a padded copy, over device memory's rate.

    # A step on one SM.
    thread_loads: float = 0.16  # Extra cost of a step where threads load.
    shifted_bytes: float = 2.56e4  # What they load, by the widest aligned access: of 2 bytes,
    word_bytes: float = 2.6e4  # of 4,
    pair_bytes: float = 3.55e4  # and of 8.
    shifted_latency: float = 0.0954  # Of each operand that passes through their registers, which no ring hides.
    sm_flops: float = 6.19e6
    sm_shared_bytes: float = 2.78e5
    sm_load_bytes: float = 1.64e5
    issue: float = 0.105  # The least that the producer takes for a stage,
    issued_box: float = 0.0198  # and for each box of TMA's.
    load_latency: float = 0.652
    exposed_latency: float = 0.0781  # How much of a stage's share of that latency nothing hides,
    starving: float = 0.864  # and how much leaves device memory idle.
    narrow_lines: float = 0.27  # These four are extra costs of loading: lines of 64 bytes rather than 128,
    straddling_lines: float = 0.954  # lines that lie across two of L2's,
    skewed_lines: float = 1.18  # lines that may start inside a sector,
    cut_lines: float = 1.63  # and lines that all end at the operand's edge.
    pairing: float = 0.0667  # Extra cost of a grid that leaves room for a second block on each SM,
    decoding_pairing: float = 0.0732  # where it decodes,
    split_pairing: float = 0.2  # and where it also shares K.

    # FP8 steps.
    fp8_stage: float = 0.221  # Loading a stage takes this long,
    scaled_stage: float = 0.34  # or this with scales,
    fp8_loading: float = 0.317  # plus this much of what its bytes would take in a 16-bit step.
    fp8_multicast: float = 0.0196  # Extra cost for each further block that multicasts.
    promotion_latency: float = 0.085  # For a round of 64 rows by 128 of K,
    promotion: float = 0.0004  # and for each of its columns.
    segment_gaps: float = 0.00637  # For each run of its columns that has one scale.
    promotion_gaps: float = 0.0354  # These four are idle shares of the tensor cores: with two warpgroups and no gap,
    scaling_gaps: float = 0.0518  # with scales,
    side_by_side: float = 0.0857  # with warpgroups side by side,
    column_gaps: float = 0.515  # and with a scale for each column.

    # Mixed-input steps.
    e2m1_decoding: float = 0.107  # These seven are for a round: of MXFP4,
    nvfp4_decoding: float = 0.15
    int4_decoding: float = 0.107
    fp8_decoding: float = 0.137
    turned_decoding: float = 0.396  # of four-bit codes that run across K,
    e2m1_narrowing: float = 0.235  # and of four-bit codes into FP8.
    int4_narrowing: float = 0.139
    row_scaling: float = 3.34e-05  # Promoting each of a round's columns.
    vote: float = 0.0246  # A warpgroup's wait at each stage,
    nvfp4_stage: float = 0.0738  # or these two in formats that need no vote,
    int4_stage: float = 0.0246
    decoding_drain: float = 0.0473  # and further with no gap.
    round_latency: float = 0.0402
    exposed_share: float = 0.603  # Of the tensor cores' time, that nothing else overlaps.
    mixed_input_crowding: float = 1.06  # How much of a further wave it costs to put two blocks on an SM.
    ring_filling: float = 2.35e5  # The bytes of a ring that delay its first stage by a microsecond.

    scattered_values: float = 4.5e3  # That an SM sends or sums in a scatter. From one product over eight ranks.

    # fp32 steps.
    splitting: float = 0.114  # What a warpgroup takes besides its wgmmas, for a round of 64 rows by 32 of K,
    split_promotion: float = 0.00088  # and for each of its columns.
    split_exposure: float = 0.789  # How much of that the tensor cores lose whatever else is running.
    tf32_fragments: float = 0.117  # These two are the same for TF32 through registers.
    tf32_exposure: float = 0.0705
    register_wgmma: float = 0.0031  # The least that one from registers takes, however narrow.
    conversion: float = 0.0217  # The producer's time for a stage,
    converted_piece: float = 0.165  # and for each piece of a thread's,
    transposing: float = 0.237  # with this extra cost where lines run across K.
    ieee_flops: float = 4.7e5
    ieee_conversions: float = 3.28e4  # Values taken to fp64,
    ieee_roundings: float = 1.48e5  # and sums taken back.
    lone_ieee: float = 0.229  # Extra cost, where one warpgroup has nothing to hide its latency.
    ieee_step: float = 0.00353  # What is left of that latency for 8 of K.
    split_power: float = 0.856  # As `fp8_power`.

    # What all SMs share.
    l2_bytes: float = 7.34e6
    l2_straddling: float = 0.253  # These four are extra costs to L2: straddling lines,
    l2_skewed: float = 0.132  # skewed ones,
    l2_partial_panel: float = 0.102  # a tile that ends inside a panel,
    l2_across_k: float = 0.218  # and lines that run across K.
    hot_readers: float = 3.69  # Clusters that read the same bytes, before those count as hot.
    hot_share: float = 0.398  # What hot bytes cost of L2's bandwidth, and what multicast ones do.
    hot_multicast_share: float = 0.73
    packing: float = 0.446  # How far clusters crowd into a part of the GPU, and so of L2's bandwidth.
    sparse_fetch: float = 0.136  # The power of a grid's sparseness that device memory takes longer by.
    short_runs: float = 0.0585  # Extra cost to device memory of an operand that is read 128 bytes at a time.
    later_waves: float = 0.238  # How much of the operands further waves fetch again,
    stream_reader: float = 0.0519  # and Stream-K's workers do, from being at several depths.
    last_wave: float = 0.281  # How much of a thin last wave's time overlaps nothing.
    sustained_flops: float = 9.73e8  # These two add up to the power limit.
    sustained_l2_bytes: float = 8e7
    filled_power: float = 0.31  # The power of the tiles' filled share that their energy goes by.
    fp8_power: float = 1.16  # The energy of an FP8 step and of a mixed-input one, over a 16-bit step's that is as long.
    decoding_power: float = 0.801

    # Large 16-bit products, under sustained load.
    throttling: float = 0.51  # The power of its energy that a product's time goes by.
    throttled_flops: float = 1.2e9  # These four add up to that energy: arithmetic,
    throttled_stage_bytes: float = 4.65e7  # what fills the rings,
    throttled_l2_bytes: float = 4.62e7  # what L2 delivers,
    throttled_memory_bytes: float = 7.04e6  # and what device memory delivers.
    drift: float = 1.52  # Extra cost of a long K, for each share by which a block's loads pass
    steady_load_bytes: float = 7.93e4  # this rate.
    drift_turns: float = 1.26  # The further tiles of a block after which half of that has built up.
    ragged_drift: float = 0.101  # That cost where some warpgroups have no rows, and their blocks run ahead.
    drift_partial_panel: float = 0.239  # What a tile that ends inside a panel adds to those loads.

    # Groups.
    group_tile: float = 1.5  # Finding a tile among them.
    idle_slice: float = 0.151  # How much of its share a warpgroup saves that has no rows.
    ragged_reader: float = 0.0975  # Extra cost of a group's weights for each further tile of its rows.

    # The epilogue.
    tile: float = 0.794
    staged_run: float = 0.089  # For each run of chunks.
    staging_turn: float = 0.505  # Waiting for a buffer that an input matrix passes through too.
    further_chunk: float = 0.126  # For each chunk of each matrix but the first.
    sm_instructions: float = 2.72e5
    lone_instructions: float = 0.947  # Their extra cost to a team, whose warps have no other to hide their latency.
    sm_store_bytes: float = 2e5
    narrow_store: float = 0.153  # The power of a line's shortness that a store takes longer by.
    half_sector_store: float = 5.2  # The extra cost of lines of 16 bytes.
    direct_store: float = 8.56  # These two are over a store by TMA.
    thread_store: float = 5.9
    skewed_direct: float = 1.28  # These two are over a direct store of aligned lines.
    unpaired_direct: float = 2.94
    unhidden_share: float = 0.13  # Of an epilogue that runs beside the other team's main loop,
    paired_share: float = 0.568  # and of one that runs beside a second block.

    # Reductions.
    cluster_sum: float = 0.424
    exchanged_chunk: float = 0.0518
    sm_exchange_bytes: float = 2.73e4
    second_kernel: float = 1.75
    summed_slice: float = 0.0378
    finish_block: float = 0.00115
    finished_bytes: float = 1.78e6
    counter: float = 1.14
    workspace_bytes: float = 2.65e6
    sm_workspace_bytes: float = 8.35e4
    stream_step: float = 0.02  # Extra cost of a step under Stream-K.
    fp8_stream_step: float = 0.1  # The same in FP8.
    stream_hop: float = 1.33
    stream_bytes: float = 2.38e6
    sm_stream_bytes: float = 4.11e5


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
        throttled_flops=RATES.throttled_flops * speed,
        l2_bytes=RATES.l2_bytes * min(1.0, gpu.l2_bytes / fitted.l2_bytes),
    )
