// PTX: counters and sums in global memory, ordered among all blocks of the GPU, or beyond it where it says so.
#pragma once
#include "types.cuh"

// Both add one modulo `period` and return the old value. The first releases and acquires.
DEVICE u32 count_up(u32* counter, u32 period) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(period - 1) : "memory");
  return old;
}
DEVICE u32 count_up_relaxed(u32* counter, u32 period) {
  u32 old;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(period - 1) : "memory");
  return old;
}

DEVICE u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
DEVICE void store_release(u32* counter, u32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}
DEVICE void store_relaxed(u32* counter, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// These two meet with copy engines and with other GPUs.
DEVICE u32 load_acquire_from_system(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE void add_release_to_system(u32* counter, u32 value) {
  asm volatile("red.release.sys.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// `red` returns nothing and so cannot acquire: those orders need `atom`.
template <MemoryOrder ORDER>
DEVICE void atomic_add(Quad* address, const Quad& quad) {
#define ATOMIC_ADD(instruction, result)                                                                           \
  asm volatile("{ .reg .f32 old<4>; " instruction ".gpu.global.add.v4.f32 " result "[%0], {%1, %2, %3, %4}; }"    \
               ::"l"(address), "f"(quad.values[0]), "f"(quad.values[1]), "f"(quad.values[2]), "f"(quad.values[3]) \
               : "memory")
  if constexpr (ORDER == MemoryOrder::relaxed) ATOMIC_ADD("red.relaxed", "");
  if constexpr (ORDER == MemoryOrder::release) ATOMIC_ADD("red.release", "");
  if constexpr (ORDER == MemoryOrder::acquire) ATOMIC_ADD("atom.acquire", "{old0, old1, old2, old3}, ");
  if constexpr (ORDER == MemoryOrder::acq_rel) ATOMIC_ADD("atom.acq_rel", "{old0, old1, old2, old3}, ");
#undef ATOMIC_ADD
}
