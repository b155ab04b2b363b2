// Loads a quantised operand that wgmma cannot take as codes, and leaves its values in the stage, in 16 bits.
// Its lines are aligned, and its blocks may run either way. A thread takes pieces of 32 codes, which share a scale.
#pragma once
#include "formats/e2m1.cuh"
#include "operand.cuh"

template <int INDEX>
class DequantizingLoader : public Loader {
  using Loaded = Operand<INDEX>;
  using Tile = Loaded::Tile;
  static constexpr Type CODE = TRAITS[INDEX].code;
  using Source = Matrix<INDEX, CODE>;
  static constexpr int SCALES = has_scales(INDEX) ? scales_of(INDEX) : INDEX;  // Otherwise the epilogue has them.
  static constexpr int WIDTH = 32, PER_BYTE = CODE == Type::e2m1 ? 2 : 1, VECTORS = WIDTH / PER_BYTE / sizeof(Words);
  static constexpr int PER_LINE = Tile::LENGTH / WIDTH, PIECES = Tile::LINES * PER_LINE;
  static constexpr int IN_FLIGHT = smaller(ceil_div(PIECES, WARPGROUP), 2);

 public:
  DEVICE DequantizingLoader(const Arguments& arguments, const Unit& unit, BlockCoords block, u32 /*thread*/)
      : source_(arguments, unit.batch), scales_(arguments, unit.batch), depth_(unit.depth),
        rows_{Loaded::first_row(unit, block), Loaded::IS_A ? unit.rows.end : unit.columns.end} {}

  DEVICE void load_by_threads(u32 step, u32 stage, u32 thread) const {
#pragma unroll 1
    for (u32 first = thread; first < PIECES; first += IN_FLIGHT * WARPGROUP) {
      Piece pieces[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn)
        pieces[turn] = load(step, smaller(first + turn * WARPGROUP, PIECES - 1));
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn)
        if (first + turn * WARPGROUP < PIECES) store(stage, first + turn * WARPGROUP, pieces[turn]);
    }
  }

 private:
  struct Piece {
    Words codes[VECTORS];
    u32 scale, present;
  };

  DEVICE Piece load(u32 step, u32 index) const {
    const u32 k = depth_.begin + step * TILE_K, line = Source::line(rows_.begin, k) + index / PER_LINE;
    const u32 position = Source::position(rows_.begin, k) + index % PER_LINE * WIDTH;
    Piece piece;
    const u32 lines = Source::line(rows_.end, depth_.end), length = Source::position(rows_.end, depth_.end);
    piece.present = line < lines ? excess(length, position) : 0;
    const char* codes = source_.along(line, position / PER_BYTE);
#pragma unroll
    for (int part = 0; part < VECTORS; ++part)
      piece.codes[part] = load_global_words_if(part * sizeof(Words) < piece.present, codes + part * sizeof(Words));
    if constexpr (has_scales(INDEX)) {
      constexpr u32 BLOCK_ROWS = TRAITS[SCALES].span, BLOCK_DEPTH = TRAITS[SCALES].block_depth;
      const u32 row = Source::line(line, position), column = Source::position(line, position);
      const char* scale = scales_.at(row / BLOCK_ROWS, column / BLOCK_DEPTH);
      piece.scale = load_global_if<Matrix<SCALES>::ELEMENT_BYTES>(piece.present, scale);
    }
    return piece;
  }

  DEVICE static void store(u32 stage, u32 index, const Piece& piece) {
    const float scale = has_scales(INDEX) ? decode<Matrix<SCALES>::TYPE>(piece.scale) : 1.0f;
#pragma unroll
    for (int part = 0; part < WIDTH / 8; ++part) {
      Words values;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int element = 8 * part + 2 * pair;
        const auto value = [&](int half) {
          return element + half < piece.present ? code_at(piece, element, half) * scale : 0.0f;
        };
        values.bits[pair] = encode_pair<Loaded::Source::TYPE>(value(0), value(1));
      }
      const u32 offset = Tile::offset(index / PER_LINE, index % PER_LINE * WIDTH + 8 * part);
      store_shared_words(Shared::operand(INDEX, stage) + offset, values);
    }
  }

  // One half of the pair that starts at `element`.
  DEVICE static float code_at(const Piece& piece, int element, int half) {
    if constexpr (PER_BYTE == 2) {
      return decode<Type::bf16>(e2m1_pair(piece.codes[0].bits[element / 2 % 4], element / 8) >> 16 * half) * 0x1p126f;
    } else {
      const u16 pair = piece.codes[element / 16].bits[element / 4 % 4] >> element % 4 * 8;
      return decode<Type::fp16>(widen_fp8_pair<CODE>(pair) >> 16 * half);
    }
  }

  Source source_;
  Matrix<SCALES> scales_;
  Range depth_, rows_;
};
