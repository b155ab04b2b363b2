// Finishes a reduction of contiguous fp32 values [outer, length, inner].
// A warp takes a row if `inner` is 1. Otherwise a block takes 32 columns, and each of its warps every 32nd row.
#include "config.cuh"
#include "finish/reducing.cuh"
#include "ptx/memory.cuh"

// `small/nodes.py` mirrors it.
struct Arguments {
  const char* values;
  char* results;
  u64 outer, length, inner, divisor;
};

using Step = Reducing<OPERATION>;
constexpr int WARPS = THREADS / WARP, BYTES = bytes_of(TYPE), IN_FLIGHT = 8, TERMS = 16;

// A lane takes four neighbours in every 128, and passes TERMS of them at a time to `take`.
template <class Take>
DEVICE void read_row(const char* row, u32 length, u32 lane, Take take) {
#pragma unroll 1
  for (u32 start = 0; start < length; start += TERMS * WARP) {
    const auto place = [&](int load) { return start + load / 4 * 4 * WARP + 4 * lane + load % 4; };
    u32 loaded[TERMS];
#pragma unroll
    for (int load = 0; load < TERMS; ++load)
      loaded[load] = load_global_if<4>(place(load) < length, row + 4ull * place(load));
    take([&](int load) { return place(load) < length ? decode<Type::fp32>(loaded[load]) : Step::neutral(); });
  }
}

template <class Step, class Term>
DEVICE float with_terms(float total, Term at) {
#pragma unroll
  for (int load = 0; load < TERMS; load += 4)
    total = Step::pair(total, Step::pair(Step::pair(at(load), at(load + 1)), Step::pair(at(load + 2), at(load + 3))));
  return total;
}

template <class Step>
DEVICE float across_lanes(float total) {
#pragma unroll
  for (int bit = 1; bit < WARP; bit *= 2) total = Step::pair(total, from_lane_xor(total, bit));
  return total;
}

// A chain of log-sum-exps would round at the size of the result in every step, so this keeps a sum of exponentials,
// and rescales it as the largest value grows.
DEVICE float log_sum_exp(const char* row, u32 length, u32 lane) {
  using Sum = Reducing<Partial::sum>;
  using Max = Reducing<Partial::amax>;
  float largest = Max::neutral(), shift = 0.0f, sum = 0.0f;
  const auto shifted = [&](float value) { return fast_exp2(LOG2_E * (value - shift)); };
  const auto raise_to = [&](float larger) {
    shift = fabsf(larger) < -negative_infinity() ? larger : 0.0f;
    sum *= shifted(largest), largest = larger;
  };
  read_row(row, length, lane, [&](auto at) {
    raise_to(with_terms<Max>(largest, at));
    sum = with_terms<Sum>(sum, [&](int load) { return shifted(at(load)); });
  });
  raise_to(across_lanes<Max>(largest));
  return shift + logf(across_lanes<Sum>(sum));
}

DEVICE float reduce_row(const char* row, u32 length, u32 lane) {
  if constexpr (OPERATION == Partial::logsumexp) return log_sum_exp(row, length, lane);
  float total = Step::neutral();
  read_row(row, length, lane, [&](auto at) { total = with_terms<Step>(total, at); });
  return across_lanes<Step>(total);
}

DEVICE float reduce_column(const Arguments& arguments, u64 layer, u64 column, u32 warp) {
  const char* first = arguments.values + 4 * (layer * arguments.length * arguments.inner + column);
  float total = Step::neutral();
  for (u64 start = warp; start < arguments.length; start += IN_FLIGHT * WARPS) {
    u32 loaded[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
      const u64 row = start + turn * WARPS;
      loaded[turn] =
          load_global_if<4>(column < arguments.inner && row < arguments.length, first + 4 * row * arguments.inner);
    }
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn)
      if (start + turn * WARPS < arguments.length) total = Step::pair(total, decode<Type::fp32>(loaded[turn]));
  }
  store_shared(shared_base() + 4 * thread_index(), bits_of(total));
  sync_block();
  for (int other = 1; warp == 0 && other < WARPS; ++other)
    total = Step::pair(total, decode<Type::fp32>(load_shared<4>(shared_base() + 4 * (other * WARP + thread_index()))));
  return total;
}

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u32 warp = thread_index() / WARP, lane = thread_index() % WARP;
  const auto store = [&](bool wanted, u64 place, float total) {
    store_global_if<BYTES>(wanted, arguments.results + place * BYTES, encode<TYPE>(divided(total, arguments.divisor)));
  };
  follow_previous_kernel();
  if constexpr (BY_ROWS) {
    const u64 row = u64(block_index()) * WARPS + warp;
    if (row >= arguments.outer) return;
    store(lane == 0, row, reduce_row(arguments.values + 4 * row * arguments.length, arguments.length, lane));
  } else {
    const u32 per_layer = (arguments.inner + WARP - 1) / WARP, layer = block_index() / per_layer;
    const u64 column = u64(block_index() % per_layer) * WARP + lane;
    const float total = reduce_column(arguments, layer, column, warp);
    store(warp == 0 && column < arguments.inner, layer * arguments.inner + column, total);
  }
}
