// Loads a block's share of an operand by TMA.
//
// TMA takes several times longer to fill a line past the edge than to load one. So boxes past the
// edge are left out, and the box across it is shorter: by a second map, or in a list by an edit.
// A ragged edge is not the tensor's, so there the box just takes in the next group's lines.
#pragma once
#include "operand.cuh"
#include "ptx/tma.cuh"

template <int INDEX>
class TmaLoader : public Loader {
  using Loaded = Operand<INDEX>;
  using Source = Loaded::Source;
  using Tile = Loaded::Tile;
  static constexpr bool IS_A = Loaded::IS_A;
  static constexpr int SHARERS = Loaded::SHARERS, SHARE_LINES = Loaded::SHARE_LINES, PLACE = place_of(INDEX);
  static constexpr bool HAS_EDGE_MAP =
      Loaded::K_MAJOR && !LISTED && GROUPING != (IS_A ? Grouping::rows : Grouping::columns);

 public:
  DEVICE TmaLoader(const Arguments& arguments, const Unit& unit, BlockCoords block, u32 /*thread*/)
      : arguments_(&arguments), source_(arguments, unit.batch), depth_(unit.depth),
        first_row_(Loaded::first_row(unit, block) / ELEMENT_ROWS<INDEX>),
        rows_(Loaded::rows_present(unit, block) / ELEMENT_ROWS<INDEX>), first_line_(Loaded::first_own_line(block)) {
    for (u32 sharer = 0; sharer < SHARERS; ++sharer)
      sharers_ |= 1 << BlockCoords{IS_A ? block.row : sharer, IS_A ? sharer : block.column, block.split}.rank();
  }

  DEVICE static void prefetch_maps(const Arguments& arguments) {
    const u32 rows = IS_A ? arguments.grid.m : arguments.grid.n;
    if (!HAS_EDGE_MAP || rows >= SHARE_LINES) tma_prefetch_map(arguments.maps[PLACE]);
    if (HAS_EDGE_MAP && rows % SHARE_LINES > 0) tma_prefetch_map(arguments.maps[TENSORS + PLACE]);
  }

  // Of all the tiles that need a part of an operand, only the first fetches it.
  DEVICE void prefetch(const Unit& unit, u32 step) const {
    if ((IS_A ? unit.tile_column : unit.tile_row) == 0)
      for_each_box(step, [&](u32, Box box) { tma_prefetch(map(arguments_->maps), box); });
  }

  DEVICE u32 tma_bytes() const {
    if constexpr (!Loaded::K_MAJOR) return ceil_div(rows_, Tile::PANEL_LENGTH) * Tile::PANEL_BYTES;
    return (HAS_EDGE_MAP || LISTED ? rows_ : round_up(rows_, SHARE_LINES)) * Tile::SPAN * Tile::PANELS;
  }

  DEVICE void load_by_tma(const TensorMap* maps, u32 step, u32 stage) const {
    const u32 tile = Shared::operand(INDEX, stage), barrier = Shared::full(stage);
    for_each_box(step, [&](u32 offset, Box box) {
      if constexpr (SHARERS == 1) tma_load(tile + offset, map(maps), box, barrier);
      else tma_multicast(tile + offset, map(maps), box, barrier, sharers_);
    });
  }

 private:
  DEVICE const TensorMap& map(const TensorMap* maps) const {
    return maps[HAS_EDGE_MAP && rows_ < first_line_ + SHARE_LINES ? TENSORS + PLACE : PLACE];
  }

  template <class Visit>
  DEVICE void for_each_box(u32 step, Visit&& visit) const {
    const u32 k = depth_.begin + step * STEP_LENGTH<INDEX>, line = Source::line(first_row_, k) + first_line_;
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const u32 position = panel * Tile::PANEL_LENGTH;
      if ((Loaded::K_MAJOR ? first_line_ : position) < rows_)
        visit(Tile::unswizzled(first_line_, position),
              source_.box(line, Source::position(first_row_, k) + position, excess(depth_.end, line)));
    }
  }

  const Arguments* arguments_;
  Source source_;
  Range depth_;
  u32 first_row_, rows_, first_line_;
  u16 sharers_ = 0;
};
