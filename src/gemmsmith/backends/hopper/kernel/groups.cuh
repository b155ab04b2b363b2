// Numbers the tiles of groups, whose sizes are in device memory.
#pragma once
#include "shared_memory.cuh"

// How a group is cut into a cluster's tiles.
struct GroupShape {
  Range rows, columns, depth;

  DEVICE u32 tile_rows() const { return ceil_div(rows.size(), TILE_M * CLUSTER_M); }
  DEVICE u32 tile_columns() const { return ceil_div(columns.size(), TILE_N * CLUSTER_N); }

  DEVICE Unit whole_tile(const TileGrid& grid, u32 group, u32 tile, u32 first_tile) const {
    Unit unit{group, 0, 0, 0, ceil_div(depth.size(), TILE_K), {tile, 0, 1}, rows, columns, depth};
    unit.place(grid, tile_rows(), tile_columns(), tile - first_tile);
    return unit;
  }
};

// Groups that offsets cut from one dimension. An offset is clamped between the one before it and the end.
// What lies past the last offset is one more group, with no K.
//
// Each block surveys the offsets once, and leaves MARKS + 1 evenly spaced marks in shared memory.
class RaggedTiles {
  // Where a group starts, in tiles and along the ragged dimension.
  struct Mark {
    u32 tile, edge;
  };

 public:
  static constexpr bool ONE_DEPTH = false;

  DEVICE static void survey(const TileGrid& grid, u32 lane) {
    constexpr int LANE_MARKS = MARKS / WARP;
    const u32 spacing = groups_per_mark(grid), first = lane * LANE_MARKS * spacing, end = first + LANE_MARKS * spacing;
    u32 furthest = 0;
#pragma unroll 4
    for (u32 group = first; group < end; ++group) furthest = larger(furthest, offset(grid, group));
    const u32 edge = over_lanes_before(furthest, lane, [](u32 a, u32 b) { return larger(a, b); });

    Mark marks[LANE_MARKS + 1] = {{0, edge}};
#pragma unroll
    for (int mark = 0; mark < LANE_MARKS; ++mark) {
      marks[mark + 1] = marks[mark];
#pragma unroll 1
      for (u32 group = 0; group < spacing; ++group)
        marks[mark + 1] = after(grid, first + mark * spacing + group, marks[mark + 1]);
    }
    const u32 tiles_before = over_lanes_before(marks[LANE_MARKS].tile, lane, [](u32 a, u32 b) { return a + b; });
#pragma unroll
    for (int mark = 0; mark <= LANE_MARKS; ++mark)
      if (mark < LANE_MARKS || lane == WARP - 1)
        write_mark(lane * LANE_MARKS + mark, {tiles_before + marks[mark].tile, marks[mark].edge});
  }

  DEVICE static u32 count(const TileGrid&) { return load_shared<4>(Shared::mark(MARKS)); }

  DEVICE static Unit whole_tile(const TileGrid& grid, u32 tile) {
    u32 mark = 0;
#pragma unroll
    for (int stride = MARKS / 2; stride > 0; stride /= 2)
      if (load_shared<4>(Shared::mark(mark + stride)) <= tile) mark += stride;
    const u32 spacing = groups_per_mark(grid);
    u32 group = mark * spacing;
    Mark start = read_mark(mark), end = read_mark(mark + 1);
    if (spacing > 1)
      for (; (end = after(grid, group, start)).tile <= tile; ++group) start = end;
    return shape(grid, group, {start.edge, end.edge}).whole_tile(grid, group, tile, start.tile);
  }

 private:
  DEVICE static u32 groups_per_mark(const TileGrid& grid) {
    return ceil_div(grid.group_count + (GROUPING != Grouping::depth), MARKS);
  }

  DEVICE static Mark read_mark(u32 index) {
    return {load_shared<4>(Shared::mark(index)), load_shared<4>(Shared::mark(index) + 4)};
  }
  DEVICE static void write_mark(u32 index, Mark mark) {
    store_shared(Shared::mark(index), mark.tile), store_shared(Shared::mark(index) + 4, mark.edge);
  }

  DEVICE static u32 offset(const TileGrid& grid, u32 group) {
    const u32 total = GROUPING == Grouping::rows ? grid.m : GROUPING == Grouping::columns ? grid.n : grid.k;
    const bool given = group < grid.group_count;
    const char* address = grid.groups + group * grid.offset_stride;
    const u32 low = load_global_if<4>(given, address);
    const u32 high = load_global_if<4>(given && grid.wide_offsets, address + 4);
    if (int(grid.wide_offsets ? high : low) < 0) return 0;
    return !given || high > 0 ? total : smaller(low, total);
  }

  DEVICE static GroupShape shape(const TileGrid& grid, u32 group, Range cut) {
    const Range rows{0, grid.m}, columns{0, grid.n};
    const bool given = group < grid.group_count;
    if constexpr (GROUPING == Grouping::rows) return {cut, columns, {0, given ? grid.k : 0}};
    if constexpr (GROUPING == Grouping::columns) return {rows, cut, {0, given ? grid.k : 0}};
    return {rows, columns, cut};
  }

  DEVICE static Mark after(const TileGrid& grid, u32 group, Mark start) {
    if (GROUPING == Grouping::depth && group >= grid.group_count) return start;
    const u32 edge = larger(start.edge, offset(grid, group));
    const GroupShape sizes = shape(grid, group, {start.edge, edge});
    return {start.tile + sizes.tile_rows() * sizes.tile_columns(), edge};
  }

  // The values of all lower lanes combined, or 0.
  template <class Combine>
  DEVICE static u32 over_lanes_before(u32 value, u32 lane, Combine&& combine) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      const u32 lower = from_lane(value, lane - distance);
      if (lane >= distance) value = combine(value, lower);
    }
    value = from_lane(value, lane - 1);
    return lane > 0 ? value : 0;
  }
};

// A list of products, whose tiles the host has counted.
struct ListedTiles {
  static constexpr bool ONE_DEPTH = false;

  DEVICE static void survey(const TileGrid&, u32) {}
  DEVICE static u32 count(const TileGrid& grid) { return grid.tiles; }

  DEVICE static Unit whole_tile(const TileGrid& grid, u32 tile) {
    const ListEntry* table = list_entries(grid);
    u32 turn = 0;
    for (u32 end = grid.group_count; end - turn > 1;) {
      const u32 middle = (turn + end) / 2;
      if (table[middle].first_tile <= tile) turn = middle;
      else end = middle;
    }
    const u32 group = table[turn].group;
    const GroupShape shape{{0, table[group].m}, {0, table[group].n}, {0, table[group].k}};
    return shape.whole_tile(grid, group, tile, table[turn].first_tile);
  }
};
