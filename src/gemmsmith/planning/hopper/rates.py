"""The constants of the cost model, which tools/fit_costs.py fits to races on an H100."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    # Starting.
    launch: float = 0.0246
    multicast_block: float = 0.0775
    late_start: float = 0.621  # With no room to start beside the kernel before,
    crowded_start: float = 0.536  # and further for large clusters, which wait for room in one part of the GPU.
    copy_launch: float = 1.86

    # A step on one SM.
    step: float = 0.0198
    sm_flops: float = 6.47e6
    sm_shared_bytes: float = 2.72e5
    sm_load_bytes: float = 9.08e4
    load_latency: float = 0.96
    narrow_lines: float = 0.305  # These four are extra costs of loading: lines of 64 bytes rather than 128,
    straddling_lines: float = 0.381  # lines that lie across two of L2's,
    skewed_lines: float = 0.481  # lines that may start inside a sector,
    cut_lines: float = 1.05  # and lines that all end at the operand's edge.

    # Quantised steps: for a round of 64 rows by 128 of K, and promotion for each column.
    e2m1_expansion: float = 0.136
    fp8_expansion: float = 0.153
    promotion: float = 4.53e-05
    column_scales: float = 19.6  # How much longer promotion takes with them.
    round_latency: float = 0.0795
    exposed_share: float = 0.601  # Of the tensor cores' time, that nothing else overlaps.
    expanded_crowding: float = 0.526  # How much of a further wave it costs to put two blocks on an SM.

    # What all SMs share.
    l2_bytes: float = 5.7e6
    hot_readers: float = 4.42  # Clusters that read the same bytes, before those count as hot.
    hot_share: float = 0.115  # What hot bytes cost of L2's bandwidth, and what multicast ones do.
    hot_multicast_share: float = 0.538
    packing: float = 0.534  # How far clusters crowd into a part of the GPU, and so of L2's bandwidth.
    sparse_fetch: float = 0.223  # The power of a grid's sparseness that device memory takes longer by.
    later_waves: float = 1.52  # How much of the operands further waves fetch again,
    stream_reader: float = 0.189  # and Stream-K's workers do, from being at several depths.
    sustained_flops: float = 1.24e9  # These two add up to the power limit.
    sustained_l2_bytes: float = 6.22e7

    # Groups.
    group_tile: float = 1.13  # Finding a tile among them.
    ragged_reader: float = 0.0223  # Extra cost of a group's weights for each further tile of its rows.
    ragged_multicast: float = 0.0385  # Extra cost of blocks that keep in step through uneven tiles.

    # The epilogue.
    tile: float = 0.831
    sm_instructions: float = 1.1e5
    sm_store_bytes: float = 3.41e4
    narrow_store: float = 0.385  # The power of a line's shortness that a store takes longer by.
    direct_store: float = 2.53  # These two are over a store by TMA.
    thread_store: float = 1.46
    unhidden_share: float = 0.248  # Of an epilogue that runs beside the other team's main loop,
    paired_share: float = 0.712  # and of one that runs beside a second block.

    # Reductions.
    cluster_sum: float = 0.428
    cluster_block: float = 0.0132
    sm_exchange_bytes: float = 1.95e4
    second_kernel: float = 2.14
    summed_slice: float = 0.0231
    counter: float = 1.38
    workspace_bytes: float = 1.45e6
    sm_workspace_bytes: float = 3.22e4
    stream_step: float = 0.0393  # Extra cost of a step under Stream-K.
    stream_hop: float = 0.584
    stream_bytes: float = 2.99e6
    sm_stream_bytes: float = 5.98e4


RATES = Rates()
