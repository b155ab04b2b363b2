// One chunk's way into one output: straight from registers, or staged in shared memory and then
// sent on by TMA or by the warpgroup.
#pragma once
#include "epilogue/staging.cuh"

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
    const float neutral = TRAITS[INDEX].partial == Partial::sum ? 0.0f : negative_infinity();
    const Target target(arguments, region.batch);
    const auto inside = [&](int value) {
      return region.contains(Chunk::row(coords, value), Chunk::column(coords, value));
    };
    const auto held = [&](int value) { return inside(value) ? chunk.values[value] : neutral; };
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += OVER_ROWS ? 1 : 2) {
      const u32 row = region.row + Chunk::row(coords, value), column = region.column + Chunk::column(coords, value);
      const float reduced =
          OVER_ROWS ? reduce_lanes(held(value), 4, WARP)
                    : reduce_lanes(reduce_pair(held(value), held(value + 1)), 1, 4);
      const bool first = OVER_ROWS ? coords.lane() < 4 : coords.lane() % 4 == 0;
      store_global_if<4>(first && inside(value), OVER_ROWS ? target.at(row / 8, column) : target.at(row, column / 8),
                         encode<TYPE>(reduced));
    }
  }

  // For one thread. TMA clips the box at the edges, but its corner must not pass 2^31.
  DEVICE static void send_by_tma(const Arguments& arguments, const TensorMap& map, u32 tile, const Region& region) {
    if (!region.contains(0, 0)) return;
    StagedChunk<INDEX>::for_each_box(arguments, tile, region, [&](u32 from, Box box) { tma_store(map, box, from); });
  }

  // Neighbouring threads take neighbouring elements, so stores coalesce whatever the alignment.
  DEVICE static void send_by_threads(const Arguments& arguments, u32 tile, const ThreadCoords& coords,
                                     const Region& region) {
    constexpr int LINES_AT_ONCE = WARPGROUP / Tile::LENGTH, TURNS = Tile::LINES / LINES_AT_ONCE;
    constexpr int IN_FLIGHT = smaller(TURNS, 8);
    const Target target(arguments, region.batch);
    const u32 position = coords.thread % Tile::LENGTH, first_line = coords.thread / Tile::LENGTH;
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
  DEVICE static float reduce_pair(float a, float b) {
    return TRAITS[INDEX].partial == Partial::sum ? a + b : max_keeping_nan(a, b);
  }

  // Across the lanes whose numbers differ in the bits from `first` up to `end`.
  DEVICE static float reduce_lanes(float value, int first, int end) {
#pragma unroll
    for (int bit = first; bit < end; bit *= 2) value = reduce_pair(value, from_lane_xor(value, bit));
    return value;
  }
};
