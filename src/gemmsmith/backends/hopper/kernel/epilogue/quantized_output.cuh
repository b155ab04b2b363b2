// Quantised outputs. A scale needs a whole block, so a bundle of each output's chunks waits in shared memory,
// with its lines along the blocks. A crew's bundles make one matrix, and each thread codes pieces of its lines.
#pragma once
#include "epilogue/staging.cuh"
#include "formats/quantizer.cuh"

template <int INDEX>
class QuantizedOutput {
  using Values = Matrix<INDEX>;
  using Codes = Matrix<INDEX, TRAITS[INDEX].code>;
  static constexpr int SCALES = is_quantized(INDEX) ? scales_of(INDEX) : INDEX;  // So that it always exists.
  using Scales = Matrix<SCALES>;  // With a row for each block of lines.
  using BlockQuantizer = Quantizer<Codes::TYPE, Scales::TYPE>;
  using ValuePiece = Piece<Values::TYPE>;

  static constexpr int BLOCK_LINES = TRAITS[SCALES].span, BLOCK_LENGTH = TRAITS[SCALES].block_depth;
  static constexpr int ROWS = CREW * BUNDLE_M;
  static constexpr int LINES = Values::line(ROWS, BUNDLE_N), LENGTH = Values::position(ROWS, BUNDLE_N);
  static constexpr int PER_LINE = LENGTH / PIECE, TURNS = ceil_div(LINES * PER_LINE, CREW_THREADS);
  static constexpr bool ALIGNED = Values::VECTOR_BYTES == sizeof(Words);

 public:
  DEVICE QuantizedOutput(const ThreadCoords& coords, const Region& bundle)
      : coords_(coords), bundle_(bundle.shifted(-coords.place_in_crew() * BUNDLE_M, 0)) {}

  // Once the crew's bundles are staged.
  DEVICE void send(const Arguments& arguments) const {
    const Codes codes(arguments, bundle_.batch);
    const Scales scales(arguments, bundle_.batch);
    const float shared_largest = BLOCK_LINES > 1 ? largest_in_bundle() : 0.0f;
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn) {
      const Spot spot(turn, coords_.thread_in_crew());
      const ValuePiece piece = read(spot);
      const BlockQuantizer quantizer(BLOCK_LINES > 1 ? shared_largest : largest_in_line(piece));
      if (piece.present == 0) continue;
      const u32 line = Values::line(bundle_.row, bundle_.column) + spot.line;
      const u32 position = Values::position(bundle_.row, bundle_.column) + spot.position;
      quantizer.template store<ALIGNED>(codes.along(line, position / BlockQuantizer::CODES_PER_BYTE), piece);
      store_global_if<Scales::ELEMENT_BYTES>(line % BLOCK_LINES == 0 && position % BLOCK_LENGTH == 0,
                                             scales.at(line / BLOCK_LINES, position / BLOCK_LENGTH), quantizer.scale);
    }
  }

 private:
  // Eight neighbouring lanes take eight lines, which the swizzle spreads over all banks.
  struct Spot {
    u32 line, position;

    DEVICE Spot(u32 turn, u32 thread) {
      const u32 index = turn * CREW_THREADS + thread;
      line = index / (8 * PER_LINE) * 8 + index % 8, position = index / 8 % PER_LINE * PIECE;
    }
  };

  // What lies past the output's edges may be anything, so it is cleared.
  DEVICE ValuePiece read(Spot spot) const {
    const int lines = Values::line(bundle_.rows, bundle_.columns);
    const int left = int(Values::position(bundle_.rows, bundle_.columns)) - int(spot.position);
    ValuePiece piece{spot.line < LINES && int(spot.line) < lines && left > 0 ? smaller(PIECE, left) : 0, {}};
    if (piece.present == 0) return piece;
#pragma unroll
    for (int part = 0; part < ValuePiece::VECTORS; ++part)
      piece.vectors[part] = load_shared_words(
          bundle_address<INDEX>(coords_, spot.line, spot.position + part * ValuePiece::PER_VECTOR));
#pragma unroll
    for (int element = 0; !ALIGNED && element < PIECE; ++element)
      if (element >= piece.present) piece.word_of(element) &= element % ValuePiece::PER_WORD ? 0xFFFF : 0;
    return piece;
  }

  DEVICE static float largest_in_line(const ValuePiece& piece) {
    return largest_in_lanes(BlockQuantizer::largest_in(piece), 8, 8 * BLOCK_LENGTH / PIECE);
  }

  DEVICE float largest_in_bundle() const {
    constexpr int WARPS = WARPGROUP / WARP;
    float largest = 0.0f;
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn)
      largest = fmaxf(largest, BlockQuantizer::largest_in(read(Spot(turn, coords_.thread_in_crew()))));
    largest = largest_in_lanes(largest, 1, WARP);
    if (coords_.lane() == 0)
      store_shared(Shared::vector<INDEX>(coords_.consumer) + 4 * coords_.warp(), bits_of(largest));
    coords_.sync_crew();  // Orders the store of every warp of the crew before the loads.
#pragma unroll
    for (int warp = 0; warp < CREW * WARPS; ++warp) {
      const u32 stored = Shared::vector<INDEX>(coords_.consumer_at(warp / WARPS)) + 4 * (warp % WARPS);
      largest = fmaxf(largest, decode<Type::fp32>(load_shared<4>(stored)));
    }
    return largest;
  }

  const ThreadCoords& coords_;
  Region bundle_;  // The crew's.
};
