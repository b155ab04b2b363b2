#pragma once
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

struct Box { u32 position, line, layer; };

namespace simulator {

// What `SimulatedDevice.tensor_map` writes in place of the driver's opaque bytes.
struct MapFields {
  u64 address, element_bytes, sizes[4], stride_bytes[3], box[2], span, rounds_to_tf32;
  u64 unreleased, unacquired;  // Set by an edit on the device, and cleared by its fences.

  u32 bytes() const { return box[0] * box[1] * element_bytes; }

  // Calls `visit(shared, global)` for each element, with no `global` outside the tensor.
  template <class Visit>
  void for_each(Block& block, u32 start, Box corner, Visit&& visit) const {
    require(start % 128 == 0 && corner.position * element_bytes % 16 == 0, "misaligned TMA box");
    require(RAGGED ? FAR_LINE < sizes[3] : sizes[3] == 0, "a tensor map of the wrong rank");
    for (u64 line = 0; line < box[1]; ++line)
      for (u64 position = 0; position < box[0]; ++position) {
        const u64 x = corner.position + position, y = corner.line + line;
        const bool inside = x < sizes[0] && y < sizes[1] && corner.layer < sizes[2];
        const u32 place = swizzled(start + (line * box[0] + position) * element_bytes, span);
        const u64 offset = x * element_bytes + y * stride_bytes[0] + corner.layer * stride_bytes[1] +
                           FAR_LINE * stride_bytes[2];
        visit(shared(block, place, element_bytes, 1), inside ? reinterpret_cast<char*>(address + offset) : nullptr);
      }
  }
};

inline std::map<Thread*, std::vector<MapFields*>> edited_maps;

inline MapFields fields_of(const TensorMap& opaque) {
  const MapFields map = reinterpret_cast<const MapFields&>(opaque);
  require(!map.unreleased && !map.unacquired, "use of an edited tensor map with a fence missing");
  return map;
}

inline void require_unchanged(const TensorMap& opaque, const MapFields& map) {
  require(!std::memcmp(&opaque, &map, sizeof(map)), "a tensor map was rewritten while a copy used it");
}

inline void load_box(Block& block, u32 target, const TensorMap& opaque, Box box, u32 barrier) {
  const MapFields map = fields_of(opaque);
  touch_global_memory();
  require(map.span > 0, "use of a tensor map that was never encoded");
  map.for_each(block, target, box, [&](char* place, char*) { std::memset(place, POISON, map.element_bytes); });
  in_flight.push_back([=, &block, &opaque] {
    require_unchanged(opaque, map);
    map.for_each(block, target, box, [&](char* place, char* global) {
      global ? std::memcpy(place, global, map.element_bytes) : std::memset(place, 0, map.element_bytes);
      if (map.rounds_to_tf32) *reinterpret_cast<u32*>(place) = round_to_tf32(*reinterpret_cast<float*>(place));
    });
    update_barrier(block, barrier, 0, -i64(map.bytes()));
  });
}

}  // namespace simulator

inline void tma_prefetch_map(const TensorMap&) {}
inline void tma_prefetch(const TensorMap&, Box) {}

inline void tma_load(u32 target, const TensorMap& map, Box box, u32 barrier) {
  simulator::load_box(*simulator::current->block, target, map, box, barrier);
}

inline void tma_load_bytes(u32 target, const char* source, u32 bytes, u32 barrier) {
  simulator::Block& block = *simulator::current->block;
  simulator::require(bytes % 16 == 0, "a bulk copy of a part of a vector");
  char* place = simulator::shared(block, target, bytes, 16);
  std::vector<char> copy(bytes);
  simulator::copy_global(copy.data(), source, source, bytes, 16);
  std::memset(place, simulator::POISON, bytes);
  simulator::in_flight.push_back([=, &block] {
    std::memcpy(place, copy.data(), bytes);
    simulator::update_barrier(block, barrier, 0, -i64(bytes));
  });
}

inline void tma_multicast(u32 target, const TensorMap& map, Box box, u32 barrier, u16 blocks) {
  for (u32 rank = 0; rank < 16; ++rank)
    if (blocks >> rank & 1) simulator::load_box(simulator::remote(rank), target, map, box, barrier);
}

inline void tma_store(const TensorMap& opaque, Box box, u32 source) {
  const auto issued = simulator::fields_of(opaque);
  auto map = issued;
  map.sizes[0] = round_up(map.sizes[0], 16 / map.element_bytes);  // Stores are clipped to whole vectors.
  simulator::touch_global_memory();
  simulator::current->stores.open.push_back([=, &opaque] {
    simulator::require_unchanged(opaque, issued);
    map.for_each(*simulator::current->block, source, box, [&](char* place, char* global) {
      if (global) std::memcpy(global, place, map.element_bytes);
    });
  });
}
inline void tma_commit_stores() { simulator::current->stores.commit(); }

template <int PENDING>
void tma_wait_until_read() { simulator::current->stores.finish_all_but(PENDING); }

struct MapEdit {
  const char* address;
  u32 length, lines, box_lines;
  i64 line_bytes;
};

namespace simulator {
inline void apply(MapFields& map, const MapEdit& edit) {
  require(u64(edit.address) % 16 == 0 && edit.line_bytes % 16 == 0 && edit.length && edit.lines, "bad tensor map");
  map.address = u64(edit.address), map.sizes[0] = edit.length, map.sizes[1] = edit.lines;
  require(edit.box_lines > 0 && edit.box_lines <= 256, "bad box");
  map.box[1] = edit.box_lines, map.stride_bytes[0] = edit.line_bytes, map.unreleased = map.unacquired = true;
}
inline MapFields& shared_map(u32 address) {
  return *reinterpret_cast<MapFields*>(shared(*current->block, address, sizeof(TensorMap), 128));
}
}  // namespace simulator

inline void edit_map_in_shared(u32 map, const MapEdit& edit) { simulator::apply(simulator::shared_map(map), edit); }
inline void edit_map_in_global(TensorMap& opaque, const MapEdit& edit) {
  auto& map = reinterpret_cast<simulator::MapFields&>(opaque);
  simulator::apply(map, edit);
  simulator::edited_maps[simulator::current].push_back(&map);
}
inline void publish_map(TensorMap& target, u32 source) {
  sync_warp();
  if (elect_one()) (reinterpret_cast<simulator::MapFields&>(target) = simulator::shared_map(source)).unreleased = false;
}
inline void release_maps() {
  for (auto* map : std::exchange(simulator::edited_maps[simulator::current], {})) map->unreleased = false;
}
inline void acquire_map(const TensorMap& opaque) {
  auto& map = reinterpret_cast<simulator::MapFields&>(const_cast<TensorMap&>(opaque));
  map.unacquired = map.unreleased;
}
