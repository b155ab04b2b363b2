// Sums each token's rows and quantises the sums, which never reach memory.
#include "formats/regions.cuh"
#include "routing/choices.cuh"

static_assert(TYPE == Type::fp32 && !MEASURES_ONLY && !MEASURED);
constexpr int IN_FLIGHT = ALIGNED ? 4 : 1;  // Each takes a register for every element.

struct TokenSums {
  DEVICE static void fill(const Arguments& arguments, PlacedPiece& piece, u64 token, u32 column) {
    float sums[PIECE] = {};
    const u32 top_k = piece.present ? arguments.top_k : 0;  // Otherwise the token may not exist.
    add_choices<IN_FLIGHT>(sums, arguments.extra, top_k, token, [&](bool wanted, u64 row) {
      Piece<TYPE> part = {};
      load_piece(part, wanted ? piece.present : 0, arguments.values + (row * arguments.columns + column) * BYTES);
      return part;
    });
#pragma unroll
    for (int element = 0; element < PIECE; ++element) piece.word_of(element) = bits_of(sums[element]);
  }
};

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) { quantize_region<TokenSums>(arguments); }
