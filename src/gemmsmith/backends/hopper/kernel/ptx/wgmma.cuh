// PTX: the warpgroup's matrix instruction.
#pragma once
#include "config.cuh"

// An operand in shared memory, swizzled in lines of SPAN bytes. Groups of 8 lines follow each other,
// and panels are PANEL_STRIDE apart (which a K-major operand never needs). Fields count 16 bytes.
template <int SPAN, int PANEL_STRIDE>
DEVICE u64 wgmma_descriptor(u32 address) {
  constexpr u64 SWIZZLE = SPAN == 128 ? 1 : SPAN == 64 ? 2 : 3;
  constexpr u32 ADDRESS_BITS = 0x3FFFF;
  return ((address & ADDRESS_BITS) / 16 | PANEL_STRIDE / 16 << 16) | u64(8 * SPAN / 16) << 32 | SWIZZLE << 62;
}

// The address field cannot overflow, so only the low word needs adding to.
DEVICE u64 advance_descriptor(u64 descriptor, u32 bytes, u32 times = 1) {
  return descriptor >> 32 << 32 | u32(u32(descriptor) + bytes / 16 * times);
}

// accumulators = a * b, plus their old values if `keep_accum`. `registers(i)` names the thread's i-th register.
template <bool TRANSPOSE_A, bool TRANSPOSE_B, class Registers>
DEVICE void wgmma(Registers&& registers, u64 a, u64 b, bool keep_accum) {
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, " WGMMA_INPUT_0 ", 0;"
               "  wgmma.mma_async.sync.aligned." WGMMA_SHAPE WGMMA_DEPTH_AND_TYPES " {" WGMMA_ACCUM_NAMES "}, "
               WGMMA_INPUT_1 ", " WGMMA_INPUT_2 ", keep, 1, 1, " WGMMA_INPUT_3 ", " WGMMA_INPUT_4 "; }"
               : WGMMA_ACCUM_OPERANDS(registers)
               : "r"(u32(keep_accum)), "l"(a), "l"(b), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)));
}

// Likewise for FP8 and TF32 operands, which can only be K-major.
template <class Registers>
DEVICE void wgmma_k_major(Registers&& registers, u64 a, u64 b, bool keep_accum) {
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, " WGMMA_INPUT_0 ", 0;"
               "  wgmma.mma_async.sync.aligned." WGMMA_SHAPE WGMMA_DEPTH_AND_TYPES " {" WGMMA_ACCUM_NAMES "}, "
               WGMMA_INPUT_1 ", " WGMMA_INPUT_2 ", keep, 1, 1; }"
               : WGMMA_ACCUM_OPERANDS(registers) : "r"(u32(keep_accum)), "l"(a), "l"(b));
}

// Adds to sums of 32 bits the product of int8 operands, which are K-major.
template <class Registers>
DEVICE void wgmma_int8(Registers&& registers, u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE WGMMA_DEPTH_AND_TYPES " {" WGMMA_ACCUM_NAMES "}, "
               WGMMA_INPUT_0 ", " WGMMA_INPUT_1 ", 1;" : WGMMA_ACCUM_OPERANDS(registers) : "l"(a), "l"(b));
}

// As `wgmma` with `a` in registers, as words along K: of the upper row, the lower, and then both 16 bytes further on.
template <class Registers>
DEVICE void wgmma_from_registers(Registers&& registers, const Words& a, u64 b, bool keep_accum) {
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, " WGMMA_INPUT_0 ", 0;"
               "  wgmma.mma_async.sync.aligned." WGMMA_SHAPE WGMMA_DEPTH_AND_TYPES " {" WGMMA_ACCUM_NAMES "}, {"
               WGMMA_INPUT_1 ", " WGMMA_INPUT_2 ", " WGMMA_INPUT_3 ", " WGMMA_INPUT_4 "}, "
               WGMMA_INPUT_5 ", keep, 1, 1" WGMMA_K_MAJOR_B "; }"
               : WGMMA_ACCUM_OPERANDS(registers)
               : "r"(u32(keep_accum)), "r"(a.bits[0]), "r"(a.bits[1]), "r"(a.bits[2]), "r"(a.bits[3]), "l"(b));
}

// The same for 8 columns.
template <class Registers>
DEVICE void narrow_wgmma_from_registers(Registers&& registers, const Words& a, u64 b, bool keep_accum) {
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %4, 0;"
               "  wgmma.mma_async.sync.aligned.m64n8" WGMMA_DEPTH_AND_TYPES
               " {%0, %1, %2, %3}, {%5, %6, %7, %8}, %9, keep, 1, 1, 0; }"
               : "+f"(registers(0)), "+f"(registers(1)), "+f"(registers(2)), "+f"(registers(3))
               : "r"(u32(keep_accum)), "r"(a.bits[0]), "r"(a.bits[1]), "r"(a.bits[2]), "r"(a.bits[3]), "l"(b));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when all but the latest PENDING commits are done.
template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
