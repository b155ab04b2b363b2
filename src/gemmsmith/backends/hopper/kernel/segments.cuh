// Finds a tile, or a K step, among segments. Each segment starts a new one.
#pragma once
#include "geometry.cuh"

struct SegmentPlace {
  u32 segment, index;

  // `index` counts tiles of this side over all the segments.
  template <int SIDE>
  DEVICE static SegmentPlace of(const TileGrid& grid, u32 index) {
    SegmentPlace place{0, index};
#pragma unroll
    for (int segment = 0; segment + 1 < SEGMENTS; ++segment) {
      const u32 count = ceil_div(grid.segment_sizes[segment], SIDE);
      if (place.segment == segment && place.index >= count) place = {place.segment + 1, place.index - count};
    }
    return place;
  }
};

// Products that share an operand, side by side. Their tiles are dealt as those of one wide product.
struct SegmentedTiles : DenseTiles {
  DEVICE static Unit whole_tile(const TileGrid& grid, u32 tile) {
    constexpr bool OF_ROWS = SEGMENTED == Grouping::rows;
    constexpr int SIDE = OF_ROWS ? TILE_M * CLUSTER_M : TILE_N * CLUSTER_N;
    Unit unit = DenseTiles::whole_tile(grid, tile);
    const SegmentPlace place = SegmentPlace::of<SIDE>(grid, OF_ROWS ? unit.tile_row : unit.tile_column);
    (OF_ROWS ? unit.tile_row : unit.tile_column) = place.index;
    (OF_ROWS ? unit.rows : unit.columns).end = grid.segment_sizes[place.segment];
    unit.segment = place.segment;
    return unit;
  }
};
