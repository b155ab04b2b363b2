// One chunk's way into one output: straight from registers, or staged in shared memory and then
// sent on by TMA or by the warpgroup.
#pragma once
#include "epilogue/staging.cuh"
#include "finish/reducing.cuh"

template <int INDEX>
class Output {
  using Target = Matrix<INDEX>;
  using Tile = ChunkTile<INDEX>;
  static constexpr Type TYPE = Target::TYPE;
  static constexpr int BYTES = Target::ELEMENT_BYTES;

 public:
  DEVICE static void store_directly(const Arguments& arguments, const ThreadCoords& coords, const Region& region,
                                    const Chunk& chunk) {
    constexpr bool PAIRS = Target::ROW_MAJOR && Target::VECTOR_BYTES >= 2 * BYTES;
    const ThreadElements<INDEX> elements(arguments, coords, region);
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += 2) {
      const float left = chunk.values[value], right = chunk.values[value + 1];
      const bool both = elements.inside(value + 1);
      if constexpr (!PAIRS) store_global_if<BYTES>(both, elements.at(value + 1), encode<TYPE>(right));
      else if constexpr (BYTES == 2) store_global_if<4>(both, elements.at(value), encode_pair<TYPE>(left, right));
      else store_global_pair_if(both, elements.at(value), left, right);
      store_global_if<BYTES>(elements.inside(value) && !(PAIRS && both), elements.at(value), encode<TYPE>(left));
    }
  }

  // Stores one value for every 8 rows or columns. Both reduce as a binary tree, so `swap` changes no bit.
  DEVICE static void store_partial(const Arguments& arguments, const ThreadCoords& coords, const Region& region,
                                  const Chunk& chunk) {
    constexpr bool OVER_ROWS = Target::ACCESS == Access::per_column;
    // Along a row a thread holds two of the 8, and 4 lanes the rest. Down a column it holds one, and 8 lanes do.
    constexpr int HELD = OVER_ROWS ? 1 : 2, LANES = 8 / HELD, FIRST_BIT = OVER_ROWS ? 4 : 1;
    using Step = Reducing<TRAITS[INDEX].partial>;
    const Target target(arguments, region.batch);
    const auto held = [&](int value) {  // A total that lies past the other edge is not stored.
      const bool inside = OVER_ROWS ? int(Chunk::row(coords, value)) < region.rows
                                    : int(Chunk::column(coords, value)) < region.columns;
      return inside && value < CHUNK_VALUES ? chunk.values[value % CHUNK_VALUES] : Step::neutral();
    };
#pragma unroll
    for (int first = 0; first < CHUNK_VALUES; first += 8) {
      float parts[LANES];
#pragma unroll
      for (int part = 0; part < LANES; ++part)
        parts[part] = OVER_ROWS ? held(first + part) : Step::pair(held(first + 2 * part), held(first + 2 * part + 1));
      const float total = reduce_and_scatter<Step, FIRST_BIT>(parts, coords.lane());
      const int value = first + coords.lane() / FIRST_BIT % LANES * HELD;
      const u32 down = Chunk::row(coords, value) & (OVER_ROWS ? ~7u : ~0u);
      const u32 right = Chunk::column(coords, value) & (OVER_ROWS ? ~0u : ~7u);
      const u32 row = region.row + down, column = region.column + right;
      store_global_if<4>(value < CHUNK_VALUES && region.contains(down, right),
                         OVER_ROWS ? target.at(row / 8, column) : target.at(row, column / 8), bits_of(total));
    }
  }

  // For one thread. TMA clips the box at the edges, but its corner must not pass 2^31.
  DEVICE static void send_by_tma(const Arguments& arguments, const TensorMap& map, u32 tile, const Region& region) {
    if (!region.contains(0, 0)) return;
    StagedChunk<INDEX>::for_each_box(arguments, tile, region, [&](u32 from, Box box) { tma_store(map, box, from); });
  }

  // Neighbouring threads take neighbouring elements, so stores coalesce whatever the alignment. L2 is slow to write a
  // part of a sector, so two warps that share an unaligned line start at its first whole sector, and wrap around.
  DEVICE static void send_by_threads(const Arguments& arguments, u32 tile, const ThreadCoords& coords,
                                     const Region& region) {
    constexpr int LINES_AT_ONCE = WARPGROUP / Tile::LENGTH, TURNS = Tile::LINES / LINES_AT_ONCE;
    constexpr int IN_FLIGHT = smaller(TURNS, 8), SECTOR = 32;
    constexpr bool WRAPS = Tile::LENGTH > WARP && Target::VECTOR_BYTES < sizeof(Words);
    const Target target(arguments, region.batch);
    const u32 first_line = coords.thread / Tile::LENGTH;
    const int lines = Target::line(region.rows, region.columns), length = Target::position(region.rows, region.columns);
    const i64 stride = LINES_AT_ONCE * target.line_bytes(), step = target.step() * BYTES;
    char* next = target.at(region.row, region.column) + first_line * target.line_bytes();
    const auto position_in = [&](const char* line) {
      return (coords.thread + (WRAPS ? -u32(u64(line)) % SECTOR / BYTES : 0)) % Tile::LENGTH;
    };
#pragma unroll 1
    for (int line = first_line; line < Tile::LINES; line += IN_FLIGHT * LINES_AT_ONCE) {
      u32 elements[IN_FLIGHT], positions[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        positions[turn] = position_in(next + turn * stride);
        elements[turn] = load_shared<BYTES>(tile + Tile::offset(line + turn * LINES_AT_ONCE, positions[turn]));
      }
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn, next += stride)
        store_global_if<BYTES>(line + turn * LINES_AT_ONCE < lines && int(positions[turn]) < length,
                               next + positions[turn] * step, elements[turn]);
    }
  }
};
