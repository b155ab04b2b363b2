// The sum of a token's rows, in fp32 and in the order of its choices.
#pragma once
#include "ptx/memory.cuh"

// `rows` has `top_k` for each token, and -1 for a choice with no row. `load(wanted, row)` gives something
// whose `[]` are that row's values, or zeros.
template <int IN_FLIGHT, int WIDTH, class Load>
DEVICE void add_choices(float (&sums)[WIDTH], const char* rows, u32 top_k, u64 token, Load&& load) {
#pragma unroll 1
  for (u32 first = 0; first < top_k; first += IN_FLIGHT) {
    u32 chosen[IN_FLIGHT];
    decltype(load(true, 0)) parts[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn)
      chosen[turn] = load_global_if<4>(first + turn < top_k, rows + 4 * (token * top_k + first + turn));
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn)
      parts[turn] = load(first + turn < top_k && int(chosen[turn]) >= 0, chosen[turn]);
#pragma unroll
    for (const auto& part : parts) {
#pragma unroll
      for (int element = 0; element < WIDTH; ++element) sums[element] += part[element];
    }
  }
}
