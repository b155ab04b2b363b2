// Sorts the choices of a mixture of experts by expert, keeping their order within each.
//
// A block serves one expert, and reads all the choices, so no block waits for another.
// One more block takes the choices that name no expert, and puts them last.
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

// `small.py` mirrors it. Choices are contiguous, and a *row* is a choice's place once sorted.
struct Arguments {
  const char *ids, *weights;
  char *offsets, *tokens, *rows, *sorted_weights;
  u32 choices, top_k, experts, multiple, row_count;
};

constexpr int WARPS = THREADS / WARP, IN_FLIGHT = 8;

// Calls `visit(choice, expert)` for this warp's share of the choices, a lane to each, in order.
// Past the last choice, the expert is greater than any block's.
template <class Visit>
DEVICE void for_each_choice(const Arguments& arguments, Visit&& visit) {
  const u32 share = round_up(ceil_div(arguments.choices, WARPS), WARP), begin = thread_index() / WARP * share;
  const u32 end = smaller(begin + share, arguments.choices);
#pragma unroll 1
  for (u32 first = begin; first < end; first += IN_FLIGHT * WARP) {
    const auto choice = [&](int turn) { return first + turn * WARP + thread_index() % WARP; };
    u32 low[IN_FLIGHT], high[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
      const char* id = arguments.ids + u64(choice(turn)) * ID_BYTES;
      low[turn] = load_global_if<4>(choice(turn) < end, id);
      high[turn] = load_global_if<4>(choice(turn) < end && ID_BYTES == 8, id + 4);
    }
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
      const u32 expert = high[turn] ? arguments.experts : smaller(low[turn], arguments.experts);
      if (first + turn * WARP < end) visit(choice(turn), choice(turn) < end ? expert : ~0u);
    }
  }
}

// Returns this warp's part of the rows that pad the groups before the block's. A thread counts one expert at a time.
DEVICE u32 padding_before(const Arguments& arguments, u32 block_expert) {
  const auto bin = [](u32 index) { return shared_base() + 8 * WARPS + 4 * index; };
  u32 padding = 0;
#pragma unroll 1
  for (u32 first = 0; first < block_expert; first += THREADS) {
    store_shared(bin(thread_index()), 0);
    sync_block();  // Orders the zeros before the additions,
    for_each_choice(arguments, [&](u32, u32 expert) {
      if (expert < block_expert && expert - first < THREADS) add_shared(bin(expert - first), 1);
    });
    sync_block();  // and those before the reads.
    const u32 count = load_shared<4>(bin(thread_index()));
    padding += round_up(count, arguments.multiple) - count;
  }
  return warp_total(padding);
}

DEVICE void store_row(const Arguments& arguments, u32 row, u32 token, u32 weight_bits) {
  store_global_if<4>(row < arguments.row_count, arguments.tokens + 4 * u64(row), token);
  store_global_if<4>(row < arguments.row_count, arguments.sorted_weights + 4 * u64(row), weight_bits);
}

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u32 block_expert = block_index(), warp = thread_index() / WARP, lane = thread_index() % WARP;
  const auto counts = [](u32 warp) { return shared_base() + 8 * warp; };
  follow_previous_kernel();

  u32 lower = arguments.multiple > 1 ? padding_before(arguments, block_expert) : 0, equal = 0;
  for_each_choice(arguments, [&](u32, u32 expert) {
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
  const u32 offset = round_up(end, arguments.multiple);
  store_global_if<4>(exists && thread_index() == 0, arguments.offsets + 4 * u64(block_expert), offset);
  if (!exists)
    for (u32 spare = end + thread_index(); spare < arguments.row_count; spare += THREADS)
      store_row(arguments, spare, 0, 0);
  if (equal == 0) return;

  u32 last_token = 0;  // Only one lane of the block finds it.
  for_each_choice(arguments, [&](u32 choice, u32 expert) {
    const u32 votes = warp_votes(expert == block_expert), place = row + count_bits(votes & ((1u << lane) - 1));
    row += count_bits(votes);
    if (expert != block_expert) return;
    constexpr int WEIGHT_BYTES = bytes_of(TYPE);
    const u32 weight = load_global_if<WEIGHT_BYTES>(exists, arguments.weights + u64(choice) * WEIGHT_BYTES);
    store_global_if<4>(true, arguments.rows + 4 * u64(choice), exists ? place : ~0u);
    store_row(arguments, place, choice / arguments.top_k, encode<Type::fp32>(decode<TYPE>(weight)));
    if (place + 1 == end) last_token = choice / arguments.top_k;
  });
  if (!exists || row != end || end == offset) return;
  last_token = warp_total(last_token);
  for (u32 padding = end + lane; padding < offset; padding += WARP) store_row(arguments, padding, last_token, 0);
}
