// Quantises contiguous matrices, to the same bits as `formats/codec.py`.
//
// A team of threads takes one *region*, which is a block of the format, and each thread takes pieces of its rows.
// With one scale for a matrix, regions are slabs of it: one launch measures them, and a second codes them.
#include "config.cuh"
#include "formats/e2m1.cuh"
#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

// `quantizing.py` mirrors it.
struct Arguments {
  const char* values;
  char *codes, *scales, *maxima;
  u32 matrices, rows, columns;
  u32 region_rows, region_columns, regions_down, regions_across;
  u32 scale_strides[3];
};

constexpr bool MEASURES_ONLY = PASS == 1, MEASURED = PASS == 2, PACKED = CODE == Type::e2m1;
constexpr int BYTES = bytes_of(TYPE), PER_WORD = 4 / BYTES, VECTORS = PIECE * BYTES / sizeof(Words);
constexpr int HELD = TEAM == THREADS ? 2 : 1;  // Pieces that stay in registers. Further ones are read twice.
constexpr u32 E8M0_NAN = 255, MANTISSA_BITS = 23;

DEVICE bool is_finite(float value) { return fabsf(value) < -negative_infinity(); }

struct Piece {
  u64 first;  // Among all elements.
  u32 present;
  Words vectors[VECTORS];

  DEVICE float operator[](int element) const {
    const int word = element / PER_WORD;
    return decode<TYPE>(vectors[word / 4].bits[word % 4] >> element % PER_WORD * 16);
  }

  // Of the finite values; E2M1 has no code for the others, so there they count.
  DEVICE float largest() const {
    float largest = 0.0f;
#pragma unroll
    for (int element = 0; element < PIECE; ++element)
      if constexpr (PACKED) largest = max_keeping_nan(largest, fabsf((*this)[element]));
      else if (is_finite((*this)[element])) largest = fmaxf(largest, fabsf((*this)[element]));
    return largest;
  }
};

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
  DEVICE Piece load(u32 index) const {
    const u32 per_row = ceil_div(columns_, PIECE), row = TEAM < THREADS ? 0 : index / per_row;
    const u32 column = (index - row * per_row) * PIECE;
    const u64 line = u64(matrix) * arguments_.rows + down * arguments_.region_rows + row;
    Piece piece{line * arguments_.columns + across * arguments_.region_columns + column,
                index < pieces() ? smaller(PIECE, columns_ - column) : 0, {}};
    const char* source = arguments_.values + piece.first * BYTES;
#pragma unroll
    for (int part = 0; part < (ALIGNED ? VECTORS : PIECE); ++part) {
      if constexpr (ALIGNED) piece.vectors[part] = load_global_words_if(piece.present, source + part * sizeof(Words));
      else piece.vectors[part / PER_WORD / 4].bits[part / PER_WORD % 4] |=
          load_global_if<BYTES>(part < piece.present, source + part * BYTES) << part % PER_WORD * 16;
    }
    return piece;
  }

 private:
  const Arguments& arguments_;
  u32 rows_, columns_;
};

DEVICE float largest_in_team(float value) {
#pragma unroll
  for (int bit = 1; bit < smaller(TEAM, WARP); bit *= 2) value = fmaxf(value, from_lane_xor(value, bit));
  if constexpr (TEAM > WARP) {
    if (thread_index() % WARP == 0) store_shared(shared_base() + thread_index() / WARP * 4, bits_of(value));
    sync_block();  // Orders every warp's store before the loads.
#pragma unroll
    for (int warp = 0; warp < TEAM / WARP; ++warp)
      value = fmaxf(value, decode<Type::fp32>(load_shared<4>(shared_base() + 4 * warp)));
  }
  return value;
}

// As it is stored.
DEVICE u32 scale_for(float largest) {
  if constexpr (PACKED) return is_finite(largest) ? excess(bits_of(largest) >> MANTISSA_BITS, 2) : E8M0_NAN;
  const float least = fmaxf(largest / (CODE == Type::e4m3 ? 448.0f : 57344.0f), 1.17549435e-38f);
  if constexpr (SCALE == Type::fp32) return bits_of(largest == 0.0f ? 1.0f : least);
  return largest == 0.0f ? 0 : (bits_of(least) + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS;
}

// Divides by a scale, correctly rounded. One correction of a product with the rounded reciprocal does that,
// as long as the remainder does not underflow, so a tiny scale is first made larger.
class Divisor {
 public:
  DEVICE explicit Divisor(u32 scale) {
    const float value = decode<SCALE>(scale);
    boost_ = value < 0x1p-60f ? 0x1p64f : 1.0f, value_ = value * boost_;
    reciprocal_ = SCALE == Type::e8m0 && scale < E8M0_NAN ? decode<SCALE>(254 - scale) : 1.0f / value_;
  }

  DEVICE bool is_nan() const { return value_ != value_; }

  DEVICE float divide(float dividend) const {
    if constexpr (SCALE == Type::e8m0) return dividend * reciprocal_;
    const float boosted = dividend * boost_, guess = boosted * reciprocal_;
    return copysignf(fmaf(fmaf(-guess, value_, boosted), reciprocal_, guess), dividend);
  }

 private:
  float boost_, value_, reciprocal_;
};

DEVICE void store_codes(char* codes, const Piece& piece, const Divisor& divisor) {
  const auto ratio = [&](int element) {
    return PACKED || is_finite(piece[element]) ? divisor.divide(piece[element]) : decode<Type::fp32>(~0u >> 1);
  };
  Words vectors[PACKED ? 1 : 2] = {};
#pragma unroll
  for (int pair = 0; pair < PIECE / 2; ++pair) {
    const float low = ratio(2 * pair), high = ratio(2 * pair + 1);
    if constexpr (PACKED) vectors[0].bits[pair % 4] |= packed_e2m1_pair(rounded_e2m1_pair(low, high), pair / 4);
    else vectors[pair / 8].bits[pair / 2 % 4] |= encode_fp8_pair<CODE>(low, high) << pair % 2 * 16;
  }
  if (PACKED && divisor.is_nan()) vectors[0] = {};
  char* target = codes + piece.first / (PACKED ? 2 : 1);
#pragma unroll
  for (int part = 0; part < (ALIGNED || PACKED ? sizeof(vectors) / sizeof(Words) : PIECE); ++part) {
    if constexpr (ALIGNED || PACKED) store_global_words(target + part * sizeof(Words), vectors[part]);
    else store_global_if<1>(part < piece.present, target + part, vectors[part / 16].bits[part / 4 % 4] >> part % 4 * 8);
  }
}

KERNEL(THREADS, 2) quantize(KERNEL_ARGUMENT Arguments arguments) {
  const Region region(arguments);
  const u32 member = thread_index() % TEAM;
  follow_previous_kernel();

  Piece held[HELD];
#pragma unroll
  for (int turn = 0; turn < HELD; ++turn) held[turn] = region.load(turn * TEAM + member);
  const auto for_each_piece = [&](auto&& visit) {
#pragma unroll
    for (const Piece& piece : held)
      if (piece.present) visit(piece);
    if constexpr (TEAM == THREADS)
      for (u32 index = HELD * TEAM + member; index < region.pieces(); index += TEAM) visit(region.load(index));
  };

  float largest = 0.0f;
  char* maxima = arguments.maxima + 4 * u64(region.matrix) * arguments.regions_down;
  if constexpr (MEASURED) {
    for (u32 slab = member; slab < arguments.regions_down; slab += TEAM)
      largest = fmaxf(largest, decode<Type::fp32>(load_global_if<4>(true, maxima + 4 * slab)));
  } else {
    for_each_piece([&](const Piece& piece) { largest = max_keeping_nan(largest, piece.largest()); });
  }
  largest = largest_in_team(largest);
  if constexpr (MEASURES_ONLY) return store_global_if<4>(member == 0, maxima + 4 * region.down, bits_of(largest));

  const u32 scale = scale_for(largest), down = MEASURED ? 0 : region.down;
  const Divisor divisor(scale);
  for_each_piece([&](const Piece& piece) { store_codes(arguments.codes, piece, divisor); });
  const u64 place = u64(region.matrix) * arguments.scale_strides[0] + u64(down) * arguments.scale_strides[1] +
                    u64(region.across) * arguments.scale_strides[2];
  store_global_if<bytes_of(SCALE)>(region.exists() && member == 0 && down == region.down,
                                   arguments.scales + place * bytes_of(SCALE), scale);
}
