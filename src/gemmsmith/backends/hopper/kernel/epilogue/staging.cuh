// A chunk between a warpgroup's registers and a swizzled tile of shared memory.
#pragma once
#include "ptx/numbers.cuh"
#include "ptx/tma.cuh"
#include "epilogue/region.cuh"
#include "shared_memory.cuh"

template <int INDEX>
class StagedChunk {
  using Target = Matrix<INDEX>;
  using Tile = ChunkTile<INDEX>;
  static constexpr Type TYPE = Target::TYPE;
  static constexpr int QUADS_AT_ONCE = CHUNK_QUADS % 2 ? 1 : 2;

 public:
  // None of the three ways has a bank conflict.
  DEVICE static void write(u32 tile, const ThreadCoords& coords, const Chunk& chunk) {
    if constexpr (Target::ELEMENT_BYTES == 2) write_halves(tile, coords, chunk);
    else if constexpr (Target::ROW_MAJOR) write_float_pairs(tile, coords, chunk);
    else write_floats(tile, coords, chunk);
  }

  DEVICE static Chunk read(u32 tile, const ThreadCoords& coords) {
    Chunk chunk;
    if constexpr (Target::ELEMENT_BYTES == 2) {
#pragma unroll
      for (int quad = 0; quad < CHUNK_QUADS; quad += QUADS_AT_ONCE) {
        u32 pairs[2 * QUADS_AT_ONCE];
        load_matrices<!Target::ROW_MAJOR>(tile + matrix_line(coords, quad), pairs);
#pragma unroll
        for (int half = 0; half < 4 * QUADS_AT_ONCE; ++half)
          chunk.values[4 * quad + half] = decode<TYPE>(pairs[half / 2] >> half % 2 * 16);
      }
    } else {
#pragma unroll
      for (int value = 0; value < CHUNK_VALUES; ++value)
        chunk.values[value] = decode<TYPE>(load_shared<4>(tile + element(coords, value)));
    }
    return chunk;
  }

  // Calls `visit(address, box)` for each of the tile's TMA boxes.
  template <class Visit>
  DEVICE static void for_each_box(const Arguments& arguments, u32 tile, const Region& region, Visit&& visit) {
    const u32 line = Target::line(region.row, region.column), position = Target::position(region.row, region.column);
    const Target target(arguments, region.batch);
    const u32 lines_left = Target::line(region.rows, region.columns);
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel)
      visit(tile + panel * Tile::PANEL_BYTES, target.box(line, position + panel * Tile::PANEL_LENGTH, lines_left));
  }

 private:
  DEVICE static u32 element(const ThreadCoords& coords, int value) {
    const u32 row = Chunk::row(coords, value), column = Chunk::column(coords, value);
    return Tile::offset(Target::line(row, column), Target::position(row, column));
  }

  // A quad is one thread's part of two 8x8 matrices, and each lane gives the address of one of their lines.
  DEVICE static u32 matrix_line(const ThreadCoords& coords, int quad) {
    const u32 matrix = coords.lane() / 8 % (2 * QUADS_AT_ONCE);
    const u32 row = coords.warp() * 16 + matrix % 2 * 8, column = (quad + matrix / 2) * 8;
    return Tile::offset(Target::line(row, column) + coords.lane() % 8, Target::position(row, column));
  }

  DEVICE static void write_halves(u32 tile, const ThreadCoords& coords, const Chunk& chunk) {
#pragma unroll
    for (int quad = 0; quad < CHUNK_QUADS; quad += QUADS_AT_ONCE) {
      u32 pairs[2 * QUADS_AT_ONCE];
#pragma unroll
      for (int pair = 0; pair < 2 * QUADS_AT_ONCE; ++pair)
        pairs[pair] = encode_pair<TYPE>(chunk.values[4 * quad + 2 * pair], chunk.values[4 * quad + 2 * pair + 1]);
      store_matrices<!Target::ROW_MAJOR>(tile + matrix_line(coords, quad), pairs);
    }
  }

  // The swizzle alone would put neighbouring 128-byte lines on the same banks, so threads on odd
  // ones write the two halves of their row in the other order.
  DEVICE static void write_float_pairs(u32 tile, const ThreadCoords& coords, const Chunk& chunk) {
    constexpr int HALF = CHUNK_QUADS / 2 * 4;
    const bool odd = Chunk::row(coords, 0) * Tile::SPAN / 128 % 2;
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += 2) {
      const int other = value ^ HALF;
      const u32 column = odd ? Chunk::column(coords, other) : Chunk::column(coords, value);
      store_shared_pair(tile + Tile::offset(Chunk::row(coords, value), column),
                        odd ? chunk.values[other] : chunk.values[value],
                        odd ? chunk.values[other + 1] : chunk.values[value + 1]);
    }
  }

  DEVICE static void write_floats(u32 tile, const ThreadCoords& coords, const Chunk& chunk) {
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value)
      store_shared(tile + element(coords, value), encode<TYPE>(chunk.values[value]));
  }
};

// A crew's bundles of an output make one matrix in shared memory.
template <int INDEX>
DEVICE u32 bundle_address(const ThreadCoords& coords, u32 line, u32 position) {
  using Values = Matrix<INDEX>;
  using Tile = ChunkTile<INDEX>;
  const u32 row = Values::line(line, position), holder = CREW > 1 ? row / BUNDLE_M : 0;
  const u32 chunk = Chunk::at((row - holder * BUNDLE_M) / WGMMA_M, Values::position(line, position) / CHUNK_N);
  return Shared::bundle<INDEX>(coords.consumer_at(holder)) + chunk * Tile::BYTES +
         Tile::offset(line % Tile::LINES, position % Tile::LENGTH);
}
