// Quantises matrices into contiguous codes. A `Source` gives the values: `fill(arguments, piece, line, column)`.
//
// A team of threads takes one *region*, which is a block of the format, and each thread takes pieces of its rows.
// With one scale for a matrix, regions are slabs of it: one launch measures them, and a second codes them.
#pragma once
#include "config.cuh"
#include "formats/quantizer.cuh"
#include "ptx/threads.cuh"

// `quantizing.py` mirrors it.
struct Arguments {
  const char* values;
  char *codes, *scales;
  char* extra;  // The slabs' maxima, a fixed scale, or for a source that sums, the rows of each token.
  u32 matrices, rows, columns;
  u32 region_rows, region_columns, regions_down, regions_across;
  u32 scale_strides[3];
  u32 top_k;
};

constexpr bool MEASURES_ONLY = PASS == 1, MEASURED = PASS == 2, FIXED = PASS == 3;
using BlockQuantizer = Quantizer<CODE, SCALE, FIXED>;
constexpr int BYTES = bytes_of(TYPE);
constexpr int HELD = TEAM == THREADS ? 2 : 1;  // Pieces that stay in registers. Further ones are read twice.

struct PlacedPiece : Piece<TYPE> {
  u64 first;  // Among all elements.
};

// Into a piece of zeros.
DEVICE void load_piece(Piece<TYPE>& piece, u32 count, const char* source) {
#pragma unroll
  for (int part = 0; part < (ALIGNED ? piece.VECTORS : PIECE); ++part) {
    if constexpr (ALIGNED) piece.vectors[part] = load_global_words_if(count, source + part * sizeof(Words));
    else piece.word_of(part) |=
        load_global_if<BYTES>(part < count, source + part * BYTES) << part % piece.PER_WORD * 16;
  }
}

template <class Source>
class Region {
 public:
  u32 matrix, down, across;

  DEVICE explicit Region(const Arguments& arguments) : arguments_(arguments) {
    const u64 number = u64(block_index()) * (THREADS / TEAM) + thread_index() / TEAM;
    const u64 band = number >> 32 ? number / arguments.regions_across : u32(number) / arguments.regions_across;
    across = number - band * arguments.regions_across;
    matrix = u32(band) / arguments.regions_down, down = u32(band) - matrix * arguments.regions_down;
    rows_ = exists() ? smaller(arguments.region_rows, arguments.rows - down * arguments.region_rows) : 0;
    columns_ = smaller(arguments.region_columns, arguments.columns - across * arguments.region_columns);
  }

  DEVICE bool exists() const { return matrix < arguments_.matrices; }
  DEVICE u32 pieces() const { return rows_ * ceil_div(columns_, PIECE); }

  // Zeros past the region.
  DEVICE PlacedPiece load(u32 index) const {
    const u32 per_row = ceil_div(columns_, PIECE), row = TEAM < THREADS ? 0 : index / per_row;
    const u32 column = (index - row * per_row) * PIECE;
    const u64 line = u64(matrix) * arguments_.rows + down * arguments_.region_rows + row;
    PlacedPiece piece{{index < pieces() ? smaller(PIECE, columns_ - column) : 0, {}},
                      line * arguments_.columns + across * arguments_.region_columns + column};
    Source::fill(arguments_, piece, line, across * arguments_.region_columns + column);
    return piece;
  }

 private:
  const Arguments& arguments_;
  u32 rows_, columns_;
};

DEVICE float largest_in_team(float value) {
  value = largest_in_lanes(value, 1, smaller(TEAM, WARP));
  if constexpr (TEAM > WARP) {
    if (thread_index() % WARP == 0) store_shared(shared_base() + thread_index() / WARP * 4, bits_of(value));
    sync_block();  // Orders every warp's store before the loads.
#pragma unroll
    for (int warp = 0; warp < TEAM / WARP; ++warp)
      value = fmaxf(value, decode<Type::fp32>(load_shared<4>(shared_base() + 4 * warp)));
  }
  return value;
}

template <class Source>
DEVICE void quantize_region(const Arguments& arguments) {
  const Region<Source> region(arguments);
  const u32 member = thread_index() % TEAM;
  follow_previous_kernel();

  PlacedPiece held[HELD];
#pragma unroll
  for (int turn = 0; turn < HELD; ++turn) held[turn] = region.load(turn * TEAM + member);
  const auto for_each_piece = [&](auto&& visit) {
#pragma unroll
    for (const PlacedPiece& piece : held)
      if (piece.present) visit(piece);
    if constexpr (TEAM == THREADS)
      for (u32 index = HELD * TEAM + member; index < region.pieces(); index += TEAM) visit(region.load(index));
  };

  float largest = 0.0f;
  char* maxima = arguments.extra + 4 * u64(region.matrix) * arguments.regions_down;
  if constexpr (MEASURED) {
    for (u32 slab = member; slab < arguments.regions_down; slab += TEAM)
      largest = fmaxf(largest, decode<Type::fp32>(load_global_if<4>(true, maxima + 4 * slab)));
  } else if constexpr (!FIXED) {
    for_each_piece([&](const auto& piece) { largest = max_keeping_nan(largest, BlockQuantizer::largest_in(piece)); });
  }
  largest = FIXED ? decode<Type::fp32>(load_global_if<4>(true, arguments.extra)) : largest_in_team(largest);
  if constexpr (MEASURES_ONLY) return store_global_if<4>(member == 0, maxima + 4 * region.down, bits_of(largest));

  const BlockQuantizer quantizer(largest);
  for_each_piece([&](const PlacedPiece& piece) {
    quantizer.store<ALIGNED>(arguments.codes + piece.first / BlockQuantizer::CODES_PER_BYTE, piece);
  });
  const u32 down = MEASURED || FIXED ? 0 : region.down;
  const u64 place = u64(region.matrix) * arguments.scale_strides[0] + u64(down) * arguments.scale_strides[1] +
                    u64(region.across) * arguments.scale_strides[2];
  store_global_if<bytes_of(SCALE)>(region.exists() && member == 0 && down == region.down,
                                   arguments.scales + place * bytes_of(SCALE), quantizer.scale);
}
