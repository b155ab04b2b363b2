// Loads a quantised operand that wgmma cannot take as codes, and leaves its values in the stage, in 16 bits.
// Its lines are aligned, and its blocks may run either way. A thread takes pieces of a line.
#pragma once
#include "formats/coded_piece.cuh"
#include "operand.cuh"

template <int INDEX>
class DequantizingLoader : public Loader {
  using Loaded = Operand<INDEX>;
  using Tile = Loaded::Tile;
  using Source = Matrix<INDEX, TRAITS[INDEX].code>;
  static constexpr int SCALES = has_scales(INDEX) ? scales_of(INDEX) : INDEX;  // Otherwise the epilogue has them.
  static constexpr u32 BLOCK_ROWS = larger(1, TRAITS[SCALES].span), BLOCK_DEPTH = larger(1, TRAITS[SCALES].block_depth);
  using Piece =
      CodedPiece<Source::TYPE, TRAITS[SCALES].type, has_scales(INDEX) * Source::position(BLOCK_ROWS, BLOCK_DEPTH)>;
  static constexpr int WIDTH = Piece::WIDTH, PER_LINE = Tile::LENGTH / WIDTH, PIECES = Tile::LINES * PER_LINE;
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
        load(pieces[turn], step, smaller(first + turn * WARPGROUP, PIECES - 1));
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn)
        if (first + turn * WARPGROUP < PIECES) store(stage, first + turn * WARPGROUP, pieces[turn]);
    }
  }

 private:
  DEVICE void load(Piece& piece, u32 step, u32 index) const {
    const u32 k = depth_.begin + step * TILE_K, line = Source::line(rows_.begin, k) + index / PER_LINE;
    const u32 position = Source::position(rows_.begin, k) + index % PER_LINE * WIDTH;
    const u32 lines = Source::line(rows_.end, depth_.end), length = Source::position(rows_.end, depth_.end);
    const auto scale_at = [&](u32 element) {
      const u32 row = Source::line(line, position + element), column = Source::position(line, position + element);
      return scales_.at(row / BLOCK_ROWS, column / BLOCK_DEPTH);
    };
    piece.load(line < lines ? excess(length, position) : 0, source_.along(line, position / Piece::PER_BYTE), scale_at);
  }

  DEVICE static void store(u32 stage, u32 index, const Piece& piece) {
#pragma unroll
    for (int first = 0; first < WIDTH; first += 8) {
      Words values;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        values.bits[pair] = encode_pair<Loaded::Source::TYPE>(piece[first + 2 * pair], piece[first + 2 * pair + 1]);
      const u32 offset = Tile::offset(index / PER_LINE, index % PER_LINE * WIDTH + first);
      store_shared_words(Shared::operand(INDEX, stage) + offset, values);
    }
  }

  Source source_;
  Matrix<SCALES> scales_;
  Range depth_, rows_;
};
