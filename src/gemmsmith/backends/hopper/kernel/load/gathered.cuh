// Loads the rows that an index names, from an aligned K-major matrix, with a warpgroup.
// A thread keeps the same rows for the whole unit, so it looks them up once.
#pragma once
#include "operand.cuh"

template <int INDEX>
class GatherLoader : public Loader {
  using Loaded = Operand<INDEX>;
  using Source = Loaded::Source;
  using Tile = Loaded::Tile;
  static constexpr int BYTES = 16, WIDTH = BYTES / Source::ELEMENT_BYTES, THREADS_PER_ROW = Tile::SPAN / BYTES;
  static constexpr int ROWS_AT_ONCE = WARPGROUP / THREADS_PER_ROW, TURNS = ceil_div(Loaded::ROWS, ROWS_AT_ONCE);

 public:
  static constexpr bool BY_ASYNC_COPY = true;

  DEVICE GatherLoader(const Arguments& arguments, const Unit& unit, BlockCoords block, u32 thread)
      : depth_(unit.depth.end), rows_(excess(Loaded::rows_present(unit, block), thread / THREADS_PER_ROW)) {
    const Source source(arguments, 0);
    const char* indices = arguments.sources + sizeof(u32) * (Loaded::first_row(unit, block) + thread / THREADS_PER_ROW);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const u32 row = load_global_if<4>(turn * ROWS_AT_ONCE < rows_, indices + sizeof(u32) * turn * ROWS_AT_ONCE);
      starts_[turn] = source.along(row, 0);
    }
  }

  DEVICE void load_by_threads(u32 step, u32 stage, u32 thread) const {
    // A copy of a constant size takes far fewer instructions.
    if (depth_ - step * TILE_K >= TILE_K) copy(step, stage, thread, [](u32) { return WIDTH; });
    else copy(step, stage, thread, [&](u32 k) { return smaller(WIDTH, excess(depth_, k)); });
  }

 private:
  template <class Count>
  DEVICE void copy(u32 step, u32 stage, u32 thread, Count&& elements_from) const {
    const u32 position = thread % THREADS_PER_ROW * WIDTH;
    const u32 target = Shared::operand(INDEX, stage) + Tile::offset(thread / THREADS_PER_ROW, position);
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const u32 k = step * TILE_K + panel * Tile::PANEL_LENGTH + position;
      const u32 present = elements_from(k) * Source::ELEMENT_BYTES, along = present ? k * Source::ELEMENT_BYTES : 0;
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn)
        if (turn * ROWS_AT_ONCE < rows_)  // Turns are whole periods of the swizzle apart.
          async_copy<BYTES>(target + panel * Tile::PANEL_BYTES + turn * ROWS_AT_ONCE * Tile::SPAN,
                            starts_[turn] + along, present);
    }
  }

  u32 depth_, rows_;  // The rows present are counted from this thread's first.
  const char* starts_[TURNS];
};
