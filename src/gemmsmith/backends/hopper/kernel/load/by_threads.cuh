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
    constexpr int WIDTH = Source::VECTOR_BYTES / Source::ELEMENT_BYTES;
#pragma unroll 4
    for (u32 index = thread; index < Own::ROWS * TILE_K / WIDTH; index += WARPGROUP) {
      const Piece run = piece<WIDTH>(step, index);
      async_copy<Source::VECTOR_BYTES>(tile + run.offset, run.source, run.present * Source::ELEMENT_BYTES);
    }
  }

  // Through registers, with several pieces in flight before the first is needed.
  DEVICE void gather_elements(u32 step, u32 tile, u32 thread) const {
    constexpr int WIDTH = 8, PIECES = Own::ROWS * TILE_K / WIDTH;
    constexpr int IN_FLIGHT = smaller(ceil_div(PIECES, WARPGROUP), PIECES_IN_FLIGHT);
#pragma unroll 1
    for (u32 first = thread; first < PIECES; first += IN_FLIGHT * WARPGROUP) {
      u32 elements[IN_FLIGHT][WIDTH], offsets[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        const Piece run = piece<WIDTH>(step, smaller(first + turn * WARPGROUP, PIECES - 1));
        const char* source = run.source;
        offsets[turn] = run.offset;
#pragma unroll
        for (int element = 0; element < WIDTH; ++element, source += source_.step() * Source::ELEMENT_BYTES)
          elements[turn][element] = load_global_if<Source::ELEMENT_BYTES>(element < run.present, source);
      }
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn)
        if (first + turn * WARPGROUP < PIECES) store_shared_halves(tile + offsets[turn], elements[turn]);
    }
  }

  Source source_;
  Range depth_, rows_;
};
