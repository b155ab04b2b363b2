"""The constants of the cost model, which tools/fit_costs.py fits to races on an H100."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    # Starting.
    launch: float = 0.0185
    multicast_block: float = 0.107
    late_start: float = 0.402  # With no room to start beside the kernel before,
    crowded_start: float = 0.186  # and further for large clusters, which wait for room in one part of the GPU.
    first_step: float = 0.198  # How much of a step passes before the ring is in full swing.
    copy_launch: float = 2.69

    # A step on one SM.
    step: float = 0.0247
    swapped: float = 0.00933  # Extra cost of a step under `swap`,
    thread_loads: float = 0.141  # and where threads load.
    sm_flops: float = 6.74e6
    sm_shared_bytes: float = 3e5
    sm_load_bytes: float = 9.39e4
    load_latency: float = 0.905
    narrow_lines: float = 0.361  # These five are extra costs of loading: lines of 64 bytes rather than 128,
    straddling_lines: float = 0.119  # lines that lie across two of L2's,
    partial_panel: float = 0.313  # a tile that ends inside a panel,
    skewed_lines: float = 0.679  # lines that may start inside a sector,
    cut_lines: float = 1.02  # and lines that all end at the operand's edge.

    # Quantised steps: for a round of 64 rows by 128 of K, and promotion for each column.
    e2m1_expansion: float = 0.118
    fp8_expansion: float = 0.117
    promotion: float = 3.8e-05
    column_scales: float = 23.4  # How much longer promotion takes with them.
    round_latency: float = 0.102
    exposed_share: float = 0.555  # Of the tensor cores' time, that nothing else overlaps.
    expanded_crowding: float = 0.602  # How much of a further wave it costs to put two blocks on an SM.

    # What all SMs share.
    l2_bytes: float = 6.16e6
    hot_readers: float = 4.27  # Clusters that read the same bytes, before those count as hot.
    hot_share: float = 0.202  # What hot bytes cost of L2's bandwidth, and what multicast ones do.
    hot_multicast_share: float = 0.532
    packing: float = 0.538  # How far clusters crowd into a part of the GPU, and so of L2's bandwidth.
    sparse_fetch: float = 0.123  # The power of a grid's sparseness that device memory takes longer by.
    short_runs: float = 0.0996  # Extra cost to device memory of an operand that is read 128 bytes at a time.
    later_waves: float = 1.46  # How much of the operands further waves fetch again,
    stream_reader: float = 0.074  # and Stream-K's workers do, from being at several depths.
    sustained_flops: float = 1.08e9  # These two add up to the power limit.
    sustained_l2_bytes: float = 5.19e7

    # Groups.
    group_tile: float = 1.59  # Finding a tile among them.
    ragged_reader: float = 0.0144  # Extra cost of a group's weights for each further tile of its rows.
    ragged_multicast: float = 0.0608  # Extra cost of blocks that keep in step through uneven tiles.

    # The epilogue.
    tile: float = 0.705
    sm_instructions: float = 4.25e4
    sm_store_bytes: float = 3.56e4
    narrow_store: float = 0.319  # The power of a line's shortness that a store takes longer by.
    direct_store: float = 3.91  # These two are over a store by TMA.
    thread_store: float = 1.62
    unhidden_share: float = 0.261  # Of an epilogue that runs beside the other team's main loop,
    paired_share: float = 0.654  # and of one that runs beside a second block.

    # Reductions.
    cluster_sum: float = 0.357
    cluster_block: float = 0.0896
    sm_exchange_bytes: float = 2.29e4
    second_kernel: float = 2.44
    summed_slice: float = 0.0131
    counter: float = 1.17
    workspace_bytes: float = 1.86e6
    sm_workspace_bytes: float = 4.35e4
    stream_step: float = 0.0216  # Extra cost of a step under Stream-K.
    stream_hop: float = 0.377
    stream_bytes: float = 2.86e6
    sm_stream_bytes: float = 4.78e4


RATES = Rates()
