// Loads an operand of any strides and alignment with a warpgroup.
#pragma once
#include "operand.cuh"

template <int INDEX>
class ThreadLoader : public Loader {
  using Own = Operand<INDEX>;
  using Source = Own::Source;
  using Tile = Own::Tile;

 public:
  static constexpr bool BY_ASYNC_COPY = Source::VECTOR_BYTES > Source::ELEMENT_BYTES;

  DEVICE ThreadLoader(const Arguments& arguments, const Unit& unit, BlockSeat block, u32 /*thread*/)
      : source_(arguments, unit.batch), depth_(unit.depth),
        rows_{Own::first_row(unit, block), Own::IS_A ? unit.rows.end : unit.columns.end} {}

  DEVICE void load_by_threads(u32 step, u32 stage, u32 thread) const {
    const u32 tile = Shared::operand(INDEX, stage);
    if constexpr (BY_ASYNC_COPY) copy_vectors(step, tile, thread);
    else if (source_.step() == 1) shift_words(step, tile, thread);
    else gather_elements(step, tile, thread);
  }

 private:
  // A run of up to WIDTH elements along a line, of which `present` are inside the group.
  struct Piece {
    u32 offset, present;
    const char* source;
  };

  template <int WIDTH>
  DEVICE Piece piece(u32 step, u32 index) const {
    const u32 k = depth_.begin + step * TILE_K;
    const u32 line_in_tile = index / (Tile::LENGTH / WIDTH), position_in_tile = index % (Tile::LENGTH / WIDTH) * WIDTH;
    const u32 line = Source::line(rows_.begin, k) + line_in_tile, lines = Source::line(rows_.end, depth_.end);
    const u32 position = Source::position(rows_.begin, k) + position_in_tile;
    const u32 length = Source::position(rows_.end, depth_.end);
    const bool inside = line < lines && position < length;
    return {Tile::offset(line_in_tile, position_in_tile), inside ? smaller(WIDTH, length - position) : 0,
            inside ? source_.along(line, position) : source_.along(0, 0)};
  }

  DEVICE void copy_vectors(u32 step, u32 tile, u32 thread) const {
    constexpr int VECTOR = Source::VECTOR_BYTES / Source::ELEMENT_BYTES;
#pragma unroll 4
    for (u32 index = thread; index < Own::ROWS * TILE_K / VECTOR; index += WARPGROUP) {
      const Piece run = piece<VECTOR>(step, index);
      async_copy<Source::VECTOR_BYTES>(tile + run.offset, run.source, run.present * Source::ELEMENT_BYTES);
    }
  }

  // The two ways below go through registers.
  static constexpr int WIDTH = 8, PIECES = Own::ROWS * TILE_K / WIDTH;

  // Contiguous lines that may start in the middle of a word: five aligned words cover a piece.
  // Speed is a matter of how many pieces are in flight.
  DEVICE void shift_words(u32 step, u32 tile, u32 thread) const {
    constexpr int IN_FLIGHT = smaller(ceil_div(PIECES, WARPGROUP), PIECES_IN_FLIGHT), WORDS = WIDTH / 2;
#pragma unroll 1
    for (u32 first = thread; first < PIECES; first += IN_FLIGHT * WARPGROUP) {
      u32 words[IN_FLIGHT][WORDS + 1], shifts[IN_FLIGHT];
      const auto own = [&](int turn) { return piece<WIDTH>(step, smaller(first + turn * WARPGROUP, PIECES - 1)); };
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        const Piece run = own(turn);
        const u32 lead = u64(run.source) % 4, bytes = run.present ? lead + 2 * run.present : 0;
        shifts[turn] = 8 * lead;
#pragma unroll
        for (int word = 0; word <= WORDS; ++word)
          words[turn][word] = load_global_if<4>(4 * word < bytes, run.source - lead + 4 * word);
      }
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        const Piece run = own(turn);
        Words vector;
#pragma unroll
        for (int word = 0; word < WORDS; ++word) {
          vector.bits[word] = funnel_right(words[turn][word], words[turn][word + 1], shifts[turn]);
          if (run.present < 2 * word + 2) vector.bits[word] = run.present > 2 * word ? u16(vector.bits[word]) : 0;
        }
        if (first + turn * WARPGROUP < PIECES) store_shared_words(tile + run.offset, vector);
      }
    }
  }

  DEVICE void gather_elements(u32 step, u32 tile, u32 thread) const {
#pragma unroll 1
    for (u32 index = thread; index < PIECES; index += WARPGROUP) {
      const Piece run = piece<WIDTH>(step, index);
      const char* source = run.source;
      Words vector = {};
#pragma unroll
      for (int element = 0; element < WIDTH; ++element, source += source_.step() * Source::ELEMENT_BYTES)
        vector.bits[element / 2] |= load_global_if<2>(element < run.present, source) << element % 2 * 16;
      store_shared_words(tile + run.offset, vector);
    }
  }

  Source source_;
  Range depth_, rows_;
};
