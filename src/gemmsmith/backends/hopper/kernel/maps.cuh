// The tensor maps of tensors FIRST to END. They are the kernel's arguments, except in a list: there the
// arguments are only patterns, which a warp copies into a slot of global memory and edits for each group.
#pragma once
#include "operand.cuh"
#include "ptx/tma.cuh"

// A slot must not be rewritten while a copy still uses it. The producer takes its slots in turn, and
// loads at least one stage from each, so it has seen that stage consumed when it comes round again.
constexpr int PRODUCER_SLOTS = STAGES + 1, BLOCK_SLOTS = PRODUCER_SLOTS + CONSUMERS;

template <int FIRST, int END, int SLOTS>
class Maps {
 public:
  // The producer is owner 0, and consumers follow.
  DEVICE Maps(const Arguments& arguments, u32 owner) : arguments_(arguments), owner_(owner) {}

  // Indexed as `Arguments::tensors` is.
  DEVICE const TensorMap* current() const { return LISTED ? slot() : arguments_.of_segment(group_).maps; }

  // An operand's box depends on the tile too.
  DEVICE bool serves(const Unit& unit) const { return !LISTED || (FIRST >= FIRST_INPUT && unit.batch == group_); }

  // For all the owner's threads. The first warp edits, and only its first thread may then use the maps.
  DEVICE void move_to(const Unit& unit, u32 thread) {
    if constexpr (SIDE_BY_SIDE) group_ = unit.segment;
    if (serves(unit)) return;
    group_ = unit.batch;
    if (++turn_ == SLOTS) turn_ = 0;
    if (thread >= WARP) return;
    for_each_index<FIRST, END>([&]<int INDEX>() {
      if constexpr (Matrix<INDEX>::ACCESS == Access::tma)
        rewrite(slot()[INDEX], arguments_.maps[INDEX], edit_for<INDEX>(unit), thread);
    });
    if (thread == 0) {
      if constexpr (MAP_UPDATE == MapUpdate::global) release_maps();  // Orders the edits before TMA's reads.
      for_each_index<FIRST, END>([&]<int INDEX>() {
        // Makes TMA drop what it has cached of the slot.
        if constexpr (Matrix<INDEX>::ACCESS == Access::tma) acquire_map(slot()[INDEX]);
      });
    }
    sync_warp();
  }

 private:
  DEVICE TensorMap* slot() const {
    const u32 index = owner_ == 0 ? turn_ : PRODUCER_SLOTS + owner_ - 1;
    return arguments_.map_slots + (u64(block_index()) * BLOCK_SLOTS + index) * TENSORS;
  }

  template <int INDEX>
  DEVICE MapEdit edit_for(const Unit& unit) const {
    using Source = Matrix<INDEX>;
    const Source source(arguments_, unit.batch);
    u32 rows = unit.rows.end, columns = unit.columns.end, box_lines = ChunkTile<INDEX>::LINES;
    if constexpr (INDEX < FIRST_INPUT) {
      rows = Operand<INDEX>::IS_A ? rows : columns, columns = unit.depth.end / (TILE_K / STEP_LENGTH<INDEX>);
      box_lines = larger(1, Operand<INDEX>::own_lines(unit, BlockCoords::mine()));
    }
    return {source.along(0, 0), Source::position(rows, columns), Source::line(rows, columns), box_lines,
            source.line_bytes()};
  }

  DEVICE void rewrite(TensorMap& target, const TensorMap& pattern, const MapEdit& edit, u32 lane) const {
    const u32 word = reinterpret_cast<const u32*>(&pattern)[lane], draft = Shared::draft_map(owner_);
    sync_warp();  // The first thread is done with the slot, and the warp with the last draft.
    if constexpr (MAP_UPDATE == MapUpdate::shared) store_shared(draft + 4 * lane, word);
    else store_global_if<4>(true, reinterpret_cast<char*>(&target) + 4 * lane, word);
    sync_warp();  // Orders the copy before the edit.
    if constexpr (MAP_UPDATE == MapUpdate::shared) {
      if (lane == 0) edit_map_in_shared(draft, edit);
      sync_warp();  // Orders the edit before the whole warp reads it.
      publish_map(target, draft);
    } else if (lane == 0) {
      edit_map_in_global(target, edit);
    }
  }

  const Arguments& arguments_;
  u32 owner_, turn_ = 0, group_ = LISTED ? ~0u : 0;  // Or the segment.
};

using OperandMaps = Maps<0, FIRST_INPUT, PRODUCER_SLOTS>;
using EpilogueMaps = Maps<FIRST_INPUT, TENSORS, 1>;
