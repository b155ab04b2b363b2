// The second of two launches that sort many choices: a block gives those of one span their rows.
//
// Each block scans all the histograms for itself, so none waits for another. Atomics only count, and a choice's row
// follows from the order of spans, of warps and of lanes. So the sort is stable, and the same on every run.
#include "routing/sorting.cuh"

// Shared memory has these tables, with a word for each group.
enum Table : u32 {
  END,         // Its count of choices, and after the scan the row past its last choice.
  FIRST,       // Its choices in earlier spans, and after the scan its first row in this one.
  LAST_TOKEN,  // One more than the token of its last choice, if that is in this span.
  CURSORS,     // A table for each warp: its count of the group's choices, and later the next row that it gives one.
};
static_assert(4 * (CURSORS + WARPS) * MOST_GROUPS == SHARED_BYTES, "routing.py disagrees");

DEVICE u32 entry(u32 table, u32 group) { return shared_base() + 4 * (table * MOST_GROUPS + group); }

DEVICE void add_histograms(const Arguments& arguments, u32 groups) {
  const u32 size = arguments.spans * groups, earlier = block_index() * groups;
#pragma unroll 1
  for (u32 first = thread_index(); first < size; first += IN_FLIGHT * THREADS) {
    u32 counts[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
      const u32 index = first + turn * THREADS;
      counts[turn] = load_global_if<4>(index < size, arguments.histograms + 4 * index);
    }
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
      const u32 index = first + turn * THREADS;
      add_shared(entry(END, index % groups), counts[turn]);
      if (index < earlier) add_shared(entry(FIRST, index % groups), counts[turn]);
    }
  }
}

// For one warp.
DEVICE void scan_groups(const Arguments& arguments, u32 groups) {
  const u32 lane = thread_index() % WARP;
  u32 rows_before = 0;
#pragma unroll 1
  for (u32 first = 0; first < groups; first += WARP) {
    const u32 group = first + lane, count = group < groups ? load_shared<4>(entry(END, group)) : 0;
    const u32 padded = round_up(count, arguments.multiple);
    u32 offset = padded;
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
      const u32 lower = from_lane(offset, lane - distance);
      offset += lane >= distance ? lower : 0;
    }
    offset += rows_before;
    rows_before = from_lane(offset, WARP - 1);
    store_global_if<4>(block_index() == 0 && group < arguments.experts, arguments.offsets + 4 * group, offset);
    const u32 start = offset - padded;
    if (group < groups) add_shared(entry(END, group), start), add_shared(entry(FIRST, group), start);
  }
}

DEVICE void scan_warps(u32 group) {
  u32 row = load_shared<4>(entry(FIRST, group));
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
    const u32 count = load_shared<4>(entry(CURSORS + warp, group));
    store_shared(entry(CURSORS + warp, group), row);
    row += count;
  }
}

// For a whole warp.
DEVICE void place_choice(const Arguments& arguments, u32 choice, u32 expert) {
  const bool is_choice = expert != NONE;
  const u32 cursor = entry(CURSORS + thread_index() / WARP, is_choice ? expert : 0), alike = lanes_alike(expert);
  const u32 row = load_shared<4>(cursor) + lanes_before(alike);
  sync_warp();  // Every lane has read its cursor before one moves it,
  if (is_choice && lanes_before(alike) == 0) store_shared(cursor, row + count_bits(alike));
  sync_warp();  // and sees it moved at the next choice.
  if (!is_choice) return;
  store_choice(arguments, choice, expert, row);
  if (row + 1 == load_shared<4>(entry(END, expert)))
    store_shared(entry(LAST_TOKEN, expert), choice / arguments.top_k + 1);
}

DEVICE void pad_groups(const Arguments& arguments) {
#pragma unroll 1
  for (u32 expert = thread_index() / WARP; expert < arguments.experts; expert += WARPS) {
    const u32 end = load_shared<4>(entry(END, expert)), last = load_shared<4>(entry(LAST_TOKEN, expert));
    if (last) fill_rows(arguments, end + thread_index() % WARP, round_up(end, arguments.multiple), WARP, last - 1);
  }
  const u32 spare = load_shared<4>(entry(END, arguments.experts)) + block_index() * THREADS + thread_index();
  fill_rows(arguments, spare, arguments.row_count, arguments.spans * THREADS, 0);
}

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u32 span = block_index(), warp = thread_index() / WARP, groups = arguments.experts + 1;
  for (u32 group = thread_index(); group < groups; group += THREADS)
    for (u32 table = 0; table < CURSORS + WARPS; ++table) store_shared(entry(table, group), 0);
  follow_previous_kernel();
  sync_block();  // Each barrier orders one phase's writes to the tables before the next phase's accesses.

  add_histograms(arguments, groups);
  for_each_choice(arguments, span, [&](u32, u32 expert) {
    if (expert != NONE) add_shared(entry(CURSORS + warp, expert), 1);
  });
  sync_block();
  if (warp == 0) scan_groups(arguments, groups);
  sync_block();
  for (u32 group = thread_index(); group < groups; group += THREADS) scan_warps(group);
  sync_block();
  for_each_choice(arguments, span, [&](u32 choice, u32 expert) { place_choice(arguments, choice, expert); });
  if (arguments.multiple == 1) return;
  sync_block();
  pad_groups(arguments);
}
