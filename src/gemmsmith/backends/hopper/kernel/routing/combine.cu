// Sums each token's rows. A thread takes WIDTH columns of one token.
#include "config.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"
#include "routing/choices.cuh"

// `small/nodes.py` mirrors it. All three are contiguous.
struct Arguments {
  const char *values, *rows;
  char* sums;
  u32 top_k, columns, blocks_per_token;
};

constexpr int BYTES = bytes_of(TYPE), PER_WORD = 4 / BYTES, IN_FLIGHT = 8;

// One element, or a whole vector.
struct Elements {
  Words words;

  DEVICE float operator[](int element) const {
    return decode<TYPE>(words.bits[element / PER_WORD] >> element % PER_WORD * 16);
  }
};

// Zero where `wanted` is false.
DEVICE Elements load_piece(bool wanted, const char* address) {
  if constexpr (WIDTH == 1) return {{{load_global_if<BYTES>(wanted, address)}}};
  return {load_global_words_if(wanted, address)};
}

DEVICE void store_piece(char* address, const float (&values)[WIDTH]) {
  if constexpr (WIDTH == 1) return store_global_if<BYTES>(true, address, encode<TYPE>(values[0]));
  Words piece = {};
#pragma unroll
  for (int element = 0; element < WIDTH; ++element)
    piece.bits[element / PER_WORD] |= encode<TYPE>(values[element]) << element % PER_WORD * 16;
  store_global_words(address, piece);
}

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u64 token = block_index() / arguments.blocks_per_token;
  const u32 column = (block_index() % arguments.blocks_per_token * THREADS + thread_index()) * WIDTH;
  follow_previous_kernel();
  if (column >= arguments.columns) return;

  float sums[WIDTH] = {};
  add_choices<IN_FLIGHT>(sums, arguments.rows, arguments.top_k, token, [&](bool wanted, u64 row) {
    return load_piece(wanted, arguments.values + (row * arguments.columns + column) * BYTES);
  });
  store_piece(arguments.sums + (token * arguments.columns + column) * BYTES, sums);
}
