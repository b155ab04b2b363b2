// One chunk's way into one output: straight from registers, or staged in shared memory and then
// sent on by TMA or by the warpgroup. This is the only place where a result is rounded.
#pragma once
#include "epilogue/region.cuh"
#include "ptx/numbers.cuh"
#include "ptx/tma.cuh"
#include "shared_memory.cuh"

template <int INDEX>
class Output {
  using Target = Matrix<INDEX>;
  using Tile = ChunkTile<INDEX>;
  static constexpr Type TYPE = Target::TYPE;
  static constexpr int BYTES = Target::ELEMENT_BYTES;

 public:
  DEVICE static void store_directly(const Arguments& arguments, const Seat& seat, const Region& region, const Chunk& chunk) {
    constexpr bool PAIRS = Target::ROW_MAJOR && Target::VECTOR_BYTES >= 2 * BYTES;
    const OwnElements<INDEX> own(arguments, seat, region);
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += 2) {
      const float left = chunk.values[value], right = chunk.values[value + 1];
      const bool both = own.inside(value + 1);
      if constexpr (!PAIRS) store_global_if<BYTES>(both, own.at(value + 1), encode<TYPE>(right));
      else if constexpr (BYTES == 2) store_global_if<4>(both, own.at(value), encode_pair<TYPE>(left, right));
      else store_global_pair_if(both, own.at(value), left, right);
      store_global_if<BYTES>(own.inside(value) && !(PAIRS && both), own.at(value), encode<TYPE>(left));
    }
  }

  // None of the three ways has a bank conflict.
  DEVICE static void stage(u32 tile, const Seat& seat, const Chunk& chunk) {
    if constexpr (BYTES == 2) stage_halves(tile, seat, chunk);
    else if constexpr (Target::ROW_MAJOR) stage_float_pairs(tile, seat, chunk);
    else stage_floats(tile, seat, chunk);
  }

  // For one thread. TMA clips the box at the edges, but its corner must not pass 2^31.
  DEVICE static void send_by_tma(const Arguments& arguments, u32 tile, const Region& region) {
    if (!region.contains(0, 0)) return;
    const Target target(arguments, region.batch);
    const u32 line = Target::line(region.row, region.column), position = Target::position(region.row, region.column);
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel)
      tma_store(target.map(), Box{position + panel * Tile::PANEL_LENGTH, line, target.layer()}, tile + panel * Tile::PANEL_BYTES);
  }

  // Neighbouring threads take neighbouring elements, so stores coalesce whatever the alignment.
  DEVICE static void send_by_threads(const Arguments& arguments, u32 tile, const Seat& seat, const Region& region) {
    constexpr int LINES_AT_ONCE = WARPGROUP / Tile::LENGTH, TURNS = Tile::LINES / LINES_AT_ONCE;
    constexpr int IN_FLIGHT = smaller(TURNS, 8);
    const Target target(arguments, region.batch);
    const u32 position = seat.thread % Tile::LENGTH, first_line = seat.thread / Tile::LENGTH;
    if (int(position) >= int(Target::position(region.rows, region.columns))) return;
    const int lines = Target::line(region.rows, region.columns);
    const i64 stride = target.along(LINES_AT_ONCE, 0) - target.along(0, 0);
    char* next = target.along(Target::line(region.row, region.column) + first_line,
                              Target::position(region.row, region.column) + position);
#pragma unroll 1
    for (int line = first_line; line < Tile::LINES; line += IN_FLIGHT * LINES_AT_ONCE) {
      u32 elements[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn)
        elements[turn] = load_shared<BYTES>(tile + Tile::offset(line + turn * LINES_AT_ONCE, position));
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn, next += stride)
        store_global_if<BYTES>(line + turn * LINES_AT_ONCE < lines, next, elements[turn]);
    }
  }

 private:
  // A quad is one thread's part of two 8x8 matrices, and each lane gives the address of one of their lines.
  DEVICE static void stage_halves(u32 tile, const Seat& seat, const Chunk& chunk) {
    constexpr int QUADS = CHUNK_QUADS % 2 ? 1 : 2;
    const u32 matrix = seat.lane() / 8 % (2 * QUADS), row = seat.warp() * 16 + matrix % 2 * 8;
#pragma unroll
    for (int quad = 0; quad < CHUNK_QUADS; quad += QUADS) {
      const u32 column = (quad + matrix / 2) * 8;
      u32 pairs[2 * QUADS];
#pragma unroll
      for (int pair = 0; pair < 2 * QUADS; ++pair)
        pairs[pair] = encode_pair<TYPE>(chunk.values[4 * quad + 2 * pair], chunk.values[4 * quad + 2 * pair + 1]);
      const u32 offset = Tile::offset(Target::line(row, column) + seat.lane() % 8, Target::position(row, column));
      store_matrices<!Target::ROW_MAJOR>(tile + offset, pairs);
    }
  }

  // The swizzle alone would put neighbouring 128-byte lines on the same banks, so threads on odd
  // ones write the two halves of their row in the other order.
  DEVICE static void stage_float_pairs(u32 tile, const Seat& seat, const Chunk& chunk) {
    constexpr int HALF = CHUNK_QUADS / 2 * 4;
    const bool odd = Chunk::row(seat, 0) * Tile::SPAN / 128 % 2;
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += 2) {
      const int other = value ^ HALF;
      const u32 column = odd ? Chunk::column(seat, other) : Chunk::column(seat, value);
      store_shared_pair(tile + Tile::offset(Chunk::row(seat, value), column), odd ? chunk.values[other] : chunk.values[value],
                        odd ? chunk.values[other + 1] : chunk.values[value + 1]);
    }
  }

  DEVICE static void stage_floats(u32 tile, const Seat& seat, const Chunk& chunk) {
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value)
      store_shared(tile + Tile::offset(Chunk::column(seat, value), Chunk::row(seat, value)), encode<TYPE>(chunk.values[value]));
  }
};
