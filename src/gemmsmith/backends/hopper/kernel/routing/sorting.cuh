// What the kernels that sort the choices of a mixture of experts have in common.
// Choices are contiguous, and a *row* is a choice's place once sorted. Those of no expert are a last group.
#pragma once
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

// `routing.py` mirrors it.
struct Arguments {
  const char *ids, *weights;
  char *offsets, *tokens, *rows, *sorted_weights;
  char* histograms;  // For each span of choices, the count of each group. Only the sort in two launches has them.
  u32 choices, top_k, experts, multiple, row_count, spans, span_length;
};

constexpr int WARPS = THREADS / WARP, IN_FLIGHT = 8;
constexpr u32 NONE = ~0u;

// Calls `visit(choice, expert)` for this warp's share of a span of the choices, a lane to each, in order.
// Past the last of them, the expert is NONE.
template <class Visit>
DEVICE void for_each_choice(const Arguments& arguments, u32 span, Visit&& visit) {
  const u32 share = arguments.span_length / WARPS, begin = (span * WARPS + thread_index() / WARP) * share;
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
      if (first + turn * WARP < end) visit(choice(turn), choice(turn) < end ? expert : NONE);
    }
  }
}

// Counts the lanes below this one among those that have a bit.
DEVICE u32 lanes_before(u32 lanes) { return count_bits(lanes & ((1u << thread_index() % WARP) - 1)); }

// Padding may leave no row for a choice of no expert.
DEVICE void store_row(const Arguments& arguments, u32 row, u32 token, u32 weight_bits) {
  store_global_if<4>(row < arguments.row_count, arguments.tokens + 4 * u64(row), token);
  store_global_if<4>(row < arguments.row_count, arguments.sorted_weights + 4 * u64(row), weight_bits);
}

DEVICE void store_choice(const Arguments& arguments, u32 choice, u32 expert, u32 row) {
  constexpr int WEIGHT_BYTES = bytes_of(TYPE);
  const bool exists = expert < arguments.experts;
  const u32 weight = load_global_if<WEIGHT_BYTES>(exists, arguments.weights + u64(choice) * WEIGHT_BYTES);
  store_global_if<4>(true, arguments.rows + 4 * u64(choice), exists ? row : NONE);
  store_row(arguments, row, choice / arguments.top_k, encode<Type::fp32>(decode<TYPE>(weight)));
}

// Gives every `stride`-th row of a range a weight of zero.
DEVICE void fill_rows(const Arguments& arguments, u32 begin, u32 end, u32 stride, u32 token) {
  for (u32 row = begin; row < end; row += stride) store_row(arguments, row, token, 0);
}
