// PTX: the tensor memory accelerator. A box's size and swizzle are in the tensor map.
#pragma once
#include "config.cuh"

// The corner of a box.
struct Box { u32 position, line, layer; };

DEVICE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A ragged kernel's maps have a fourth dimension, whose coordinate is always FAR_LINE. See `Matrix::box`.
#if RAGGED
#define TENSOR "tensor.4d"
#define BOX_IN_MAP "[%0, {%1, %2, %3, %4}]"
#else
#define TENSOR "tensor.3d"
#define BOX_IN_MAP "[%0, {%1, %2, %3}]"
#endif
#define BOX_OPERANDS "l"(&map), "r"(box.position), "r"(box.line), "r"(box.layer), "n"(FAR_LINE)

DEVICE void tma_prefetch(const TensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch." TENSOR ".L2.global " BOX_IN_MAP ";" ::BOX_OPERANDS : "memory");
}

DEVICE void tma_load(u32 target, const TensorMap& map, Box box, u32 barrier) {
  asm volatile("cp.async.bulk." TENSOR ".shared::cluster.global.mbarrier::complete_tx::bytes [%5], "
               BOX_IN_MAP ", [%6];" ::BOX_OPERANDS, "r"(target), "r"(barrier) : "memory");
}

// Writes the same place, and counts on the same barrier, in each block whose rank is a bit of `blocks`.
DEVICE void tma_multicast(u32 target, const TensorMap& map, Box box, u32 barrier, u16 blocks) {
  asm volatile("cp.async.bulk." TENSOR ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%5], " BOX_IN_MAP ", [%6], %7;"
               ::BOX_OPERANDS, "r"(target), "r"(barrier), "h"(blocks) : "memory");
}

DEVICE void tma_store(const TensorMap& map, Box box, u32 source) {
  asm volatile("cp.async.bulk." TENSOR ".global.shared::cta.bulk_group " BOX_IN_MAP ", [%5];"
               ::BOX_OPERANDS, "r"(source) : "memory");
}

#undef TENSOR
#undef BOX_IN_MAP
#undef BOX_OPERANDS

// Copies bytes that lie in a row, with no map. Both addresses and the count are multiples of 16.
DEVICE void tma_load_bytes(u32 target, const char* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but the latest PENDING of this thread's commits have read their shared memory.
template <int PENDING>
DEVICE void tma_wait_until_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// What differs between the tensor maps of a list's groups.
struct MapEdit {
  const char* address;
  u32 length, lines, box_lines;
  i64 line_bytes;
};

#define EDIT_MAP(space, place)                                                         \
  asm volatile("tensormap.replace.tile.global_address." space ".b1024.b64 [%0], %1;"   \
               "tensormap.replace.tile.global_dim." space ".b1024.b32 [%0], 0, %2;"    \
               "tensormap.replace.tile.global_dim." space ".b1024.b32 [%0], 1, %3;"    \
               "tensormap.replace.tile.box_dim." space ".b1024.b32 [%0], 1, %4;"       \
               "tensormap.replace.tile.global_stride." space ".b1024.b64 [%0], 0, %5;" \
               ::place, "l"(edit.address), "r"(edit.length), "r"(edit.lines),          \
               "r"(edit.box_lines), "l"(edit.line_bytes) : "memory")
DEVICE void edit_map_in_shared(u32 map, const MapEdit& edit) { EDIT_MAP("shared::cta", "r"(map)); }
DEVICE void edit_map_in_global(TensorMap& map, const MapEdit& edit) { EDIT_MAP("global", "l"(&map)); }
#undef EDIT_MAP

// For a whole warp: copies a map out of shared memory, and releases it to TMA.
DEVICE void publish_map(TensorMap& target, u32 source) {
  asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
               ::"l"(&target), "r"(source) : "memory");
}
DEVICE void release_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }
DEVICE void acquire_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}
