// Sorts a few choices by expert in one launch, keeping their order within each.
//
// A block serves one expert, and reads all the choices as one span, so no block waits for another.
// One more block takes the choices that name no expert.
#include "routing/sorting.cuh"

// Returns this warp's part of the rows that pad the groups before the block's. A thread counts one expert at a time.
DEVICE u32 padding_before(const Arguments& arguments, u32 block_expert) {
  const auto bin = [](u32 index) { return shared_base() + 8 * WARPS + 4 * index; };
  u32 padding = 0;
#pragma unroll 1
  for (u32 first = 0; first < block_expert; first += THREADS) {
    store_shared(bin(thread_index()), 0);
    sync_block();  // Orders the zeros before the additions,
    for_each_choice(arguments, 0, [&](u32, u32 expert) {
      if (expert < block_expert && expert - first < THREADS) add_shared(bin(expert - first), 1);
    });
    sync_block();  // and those before the reads.
    const u32 count = load_shared<4>(bin(thread_index()));
    padding += round_up(count, arguments.multiple) - count;
  }
  return warp_total(padding);
}

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u32 block_expert = block_index(), warp = thread_index() / WARP, lane = thread_index() % WARP;
  const auto counts = [](u32 warp) { return shared_base() + 8 * warp; };
  follow_previous_kernel();

  u32 lower = arguments.multiple > 1 ? padding_before(arguments, block_expert) : 0, equal = 0;
  for_each_choice(arguments, 0, [&](u32, u32 expert) {
    lower += count_bits(warp_votes(expert < block_expert)), equal += count_bits(warp_votes(expert == block_expert));
  });
  if (lane == 0) store_shared(counts(warp), lower), store_shared(counts(warp) + 4, equal);
  sync_block();  // Orders every warp's counts before their sums.

  u32 row = 0, end = 0;  // This warp's first, and the end of the block's choices.
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    const u32 before = load_shared<4>(counts(other)), own = load_shared<4>(counts(other) + 4);
    row += before + (other < warp ? own : 0), end += before + own;
  }
  const bool exists = block_expert < arguments.experts;
  const u32 offset = arguments.multiple > 1 ? round_up(end, arguments.multiple) : end;
  store_global_if<4>(exists && thread_index() == 0, arguments.offsets + 4 * u64(block_expert), offset);
  if (!exists) fill_rows(arguments, end + thread_index(), arguments.row_count, THREADS, 0);
  if (equal == 0) return;

  u32 last_choice = 0;  // Only one lane of the block finds it.
  for_each_choice(arguments, 0, [&](u32 choice, u32 expert) {
    const u32 votes = warp_votes(expert == block_expert), place = row + lanes_before(votes);
    row += count_bits(votes);
    if (expert != block_expert) return;
    store_choice(arguments, choice, expert, place);
    if (place + 1 == end) last_choice = choice;
  });
  if (exists && row == end && end < offset)
    fill_rows(arguments, end + lane, offset, WARP, warp_total(last_choice) / arguments.top_k);
}
