// Sums each token's rows in fp32, in the order of its choices. A thread takes WIDTH columns of one token.
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

// `routing.py` mirrors it. All three are contiguous, and a choice with no row has -1.
struct Arguments {
  const char *values, *rows;
  char* sums;
  u32 top_k, columns, blocks_per_token;
};

constexpr int BYTES = bytes_of(TYPE), PER_WORD = 4 / BYTES, IN_FLIGHT = 8;

// One element, or a whole vector. Zero where `wanted` is false.
DEVICE Words load_piece(bool wanted, const char* address) {
  if constexpr (WIDTH == 1) return {{load_global_if<BYTES>(wanted, address)}};
  return load_global_words_if(wanted, address);
}

DEVICE void store_piece(char* address, const float (&values)[WIDTH]) {
  if constexpr (WIDTH == 1) return store_global_if<BYTES>(true, address, encode<TYPE>(values[0]));
  Words piece = {};
#pragma unroll
  for (int element = 0; element < WIDTH; ++element)
    piece.bits[element / PER_WORD] |= encode<TYPE>(values[element]) << element % PER_WORD * 16;
  store_global_words(address, piece);
}

KERNEL(THREADS, 1) combine(KERNEL_ARGUMENT Arguments arguments) {
  const u64 token = block_index() / arguments.blocks_per_token;
  const u32 column = (block_index() % arguments.blocks_per_token * THREADS + thread_index()) * WIDTH;
  follow_previous_kernel();
  if (column >= arguments.columns) return;

  float sums[WIDTH] = {};
#pragma unroll 1
  for (u32 first = 0; first < arguments.top_k; first += IN_FLIGHT) {
    u32 rows[IN_FLIGHT];
    Words pieces[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn)
      rows[turn] = load_global_if<4>(first + turn < arguments.top_k,
                                     arguments.rows + 4 * (token * arguments.top_k + first + turn));
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn)
      pieces[turn] = load_piece(first + turn < arguments.top_k && int(rows[turn]) >= 0,
                                arguments.values + (u64(rows[turn]) * arguments.columns + column) * BYTES);
#pragma unroll
    for (const Words& piece : pieces) {
#pragma unroll
      for (int element = 0; element < WIDTH; ++element)
        sums[element] += decode<TYPE>(piece.bits[element / PER_WORD] >> element % PER_WORD * 16);
    }
  }
  store_piece(arguments.sums + (token * arguments.columns + column) * BYTES, sums);
}
