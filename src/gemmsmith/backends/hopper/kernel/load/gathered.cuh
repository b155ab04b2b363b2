// Loads the lines that an index names, from an aligned matrix, with a warpgroup.
// They are the rows of a K-major operand, or the places along K of an M- or N-major one.
#pragma once
#include "operand.cuh"

// A thread keeps the same rows for the whole unit, so it looks them up once.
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

// Every step has other lines, and its copies cannot start until it knows them. So lines are looked up a *run* of steps
// at a time, during the run before. The threads that share a line each look it up for one step of the run.
template <int INDEX>
class DepthGatherLoader : public Loader {
  using Loaded = Operand<INDEX>;
  using Source = Loaded::Source;
  using Tile = Loaded::Tile;
  static constexpr int BYTES = 16, WIDTH = BYTES / Source::ELEMENT_BYTES, THREADS_PER_LINE = Tile::SPAN / BYTES;
  static constexpr int LINES_AT_ONCE = WARPGROUP / THREADS_PER_LINE, TURNS = ceil_div(TILE_K, LINES_AT_ONCE);
  static constexpr int RUN = THREADS_PER_LINE;
  static_assert(!Loaded::K_MAJOR && GROUPING == Grouping::depth);  // The units of groups take their steps in order.

 public:
  static constexpr bool BY_ASYNC_COPY = true;

  DEVICE DepthGatherLoader(const Arguments& arguments, const Unit& unit, BlockCoords block, u32 thread)
      : first_step_(unit.k_begin - RUN) {
    const Source source(arguments, 0);
    const u32 line = thread / THREADS_PER_LINE, position = thread % THREADS_PER_LINE * WIDTH;
    start_ = source.along(0, Loaded::first_row(unit, block) + position), line_bytes_ = source.line_bytes();
    indices_ = arguments.sources + sizeof(u32) * (unit.depth.begin + line);
    depth_ = excess(unit.depth.size(), line), rows_ = excess(Loaded::rows_present(unit, block), position);
    look_up(unit.k_begin, thread);
  }

  DEVICE void load_by_threads(u32 step, u32 stage, u32 thread) const {
    // In one step, the assembler would put the moves after the look-up, and wait for it there.
    if (step - first_step_ == RUN) begin_run();
    else if (step - first_step_ == 1) look_up(first_step_ + RUN, thread);
    u32 lines[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      lines[turn] = from_lane(this_run_[turn], thread - thread % THREADS_PER_LINE + (step - first_step_));
    const u32 depth = excess(depth_, step * TILE_K);
    const bool is_whole = depth > (TURNS - 1) * LINES_AT_ONCE && rows_ % WIDTH == 0;
    if (is_whole) copy(lines, stage, thread, [](u32, u32) { return WIDTH; });
    else copy(lines, stage, thread, [&](u32 k, u32 row) { return k < depth ? smaller(WIDTH, rows_ - row) : 0; });
  }

 private:
  // Past the group's end the line is 0, of which nothing is read.
  DEVICE void look_up(u32 first_step, u32 thread) const {
    const u32 k = (first_step + thread % THREADS_PER_LINE) * TILE_K;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      next_run_[turn] = load_global_if<4>(k + turn * LINES_AT_ONCE < depth_,
                                          indices_ + sizeof(u32) * k + sizeof(u32) * turn * LINES_AT_ONCE);
  }

  DEVICE void begin_run() const {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) this_run_[turn] = next_run_[turn];
    first_step_ += RUN;
  }

  template <class Count>
  DEVICE void copy(const u32 (&lines)[TURNS], u32 stage, u32 thread, Count&& elements_at) const {
    const u32 line = thread / THREADS_PER_LINE;
    const u32 target = Shared::operand(INDEX, stage) + Tile::offset(line, thread % THREADS_PER_LINE * WIDTH);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const u32 k = turn * LINES_AT_ONCE;  // Turns are whole periods of the swizzle apart.
      const char* source = start_ + lines[turn] * line_bytes_;
      const bool in_tile = TILE_K % LINES_AT_ONCE == 0 || line + k < TILE_K;
#pragma unroll
      for (int panel = 0; panel < Tile::PANELS; ++panel)
        if (const u32 row = panel * Tile::PANEL_LENGTH; in_tile && row < rows_)
          async_copy<BYTES>(target + panel * Tile::PANEL_BYTES + k * Tile::SPAN, source + panel * Tile::SPAN,
                            elements_at(k, row) * Source::ELEMENT_BYTES);
    }
  }

  const char *start_, *indices_;  // These four are counted from this thread's first line and row.
  u32 depth_, rows_;
  i64 line_bytes_;
  mutable u32 first_step_, this_run_[TURNS] = {}, next_run_[TURNS];
};
