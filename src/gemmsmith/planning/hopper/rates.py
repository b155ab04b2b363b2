"""The constants of the cost model, which tools/fit_costs.py fits to races on an H100."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    # Starting.
    launch: float = 0.0179
    multicast_block: float = 0.0901
    late_start: float = 0.529  # With no room to start beside the kernel before,
    crowded_start: float = 0.343  # and further for large clusters, which wait for room in one part of the GPU.
    copy_launch: float = 1.77

    # A step on one SM.
    step: float = 0.0179
    swapped: float = 0.0141  # Extra cost of a step under `swap`.
    sm_flops: float = 6.51e6
    sm_shared_bytes: float = 2.85e5
    sm_load_bytes: float = 8.88e4
    load_latency: float = 0.87
    narrow_lines: float = 0.283  # These four are extra costs of loading: lines of 64 bytes rather than 128,
    straddling_lines: float = 0.242  # lines that lie across two of L2's,
    skewed_lines: float = 0.572  # lines that may start inside a sector,
    cut_lines: float = 0.918  # and lines that all end at the operand's edge.

    # Quantised steps: for a round of 64 rows by 128 of K, and promotion for each column.
    e2m1_expansion: float = 0.137
    fp8_expansion: float = 0.143
    promotion: float = 3.87e-05
    column_scales: float = 22.0  # How much longer promotion takes with them.
    round_latency: float = 0.0975
    exposed_share: float = 0.61  # Of the tensor cores' time, that nothing else overlaps.
    expanded_crowding: float = 0.498  # How much of a further wave it costs to put two blocks on an SM.

    # What all SMs share.
    l2_bytes: float = 5.96e6
    hot_readers: float = 4.31  # Clusters that read the same bytes, before those count as hot.
    hot_share: float = 0.153  # What hot bytes cost of L2's bandwidth, and what multicast ones do.
    hot_multicast_share: float = 0.479
    packing: float = 0.56  # How far clusters crowd into a part of the GPU, and so of L2's bandwidth.
    sparse_fetch: float = 0.162  # The power of a grid's sparseness that device memory takes longer by.
    short_runs: float = 0.0966  # Extra cost to device memory of an operand that is read 128 bytes at a time.
    later_waves: float = 1.43  # How much of the operands further waves fetch again,
    stream_reader: float = 0.116  # and Stream-K's workers do, from being at several depths.
    sustained_flops: float = 1.13e9  # These two add up to the power limit.
    sustained_l2_bytes: float = 5.62e7

    # Groups.
    group_tile: float = 1.34  # Finding a tile among them.
    ragged_reader: float = 0.0161  # Extra cost of a group's weights for each further tile of its rows.
    ragged_multicast: float = 0.0325  # Extra cost of blocks that keep in step through uneven tiles.

    # The epilogue.
    tile: float = 0.852
    sm_instructions: float = 1.1e5
    sm_store_bytes: float = 4.03e4
    narrow_store: float = 0.405  # The power of a line's shortness that a store takes longer by.
    direct_store: float = 3.18  # These two are over a store by TMA.
    thread_store: float = 2.06
    unhidden_share: float = 0.269  # Of an epilogue that runs beside the other team's main loop,
    paired_share: float = 0.704  # and of one that runs beside a second block.

    # Reductions.
    cluster_sum: float = 0.459
    cluster_block: float = 0.0115
    sm_exchange_bytes: float = 2.27e4
    second_kernel: float = 2.16
    summed_slice: float = 0.0172
    counter: float = 1.05
    workspace_bytes: float = 1.55e6
    sm_workspace_bytes: float = 3.75e4
    stream_step: float = 0.0285  # Extra cost of a step under Stream-K.
    stream_hop: float = 0.567
    stream_bytes: float = 2.49e6
    sm_stream_bytes: float = 5.28e4


RATES = Rates()
