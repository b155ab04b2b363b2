#pragma once
#include "config.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

template <int SPAN, int PANEL_STRIDE>
u64 wgmma_descriptor(u32 address) { return address | u64(SPAN) << 32 | u64(PANEL_STRIDE) << 40; }
inline u64 advance_descriptor(u64 descriptor, u32 bytes) { return descriptor + bytes; }

namespace simulator {
// The 16 elements along K of one row of an operand.
template <bool TRANSPOSED>
std::array<float, 16> operand_row(u64 descriptor, u32 row) {
  const u32 start = descriptor, span = descriptor >> 32 & 0xFF, panel_stride = descriptor >> 40;
  std::array<float, 16> values;
  for (u32 k = 0; k < 16; ++k) {
    const u32 offset = TRANSPOSED ? 2 * row / span * panel_stride + k * span + 2 * row % span : row * span + 2 * k;
    values[k] = decode<TRAITS[0].type>(shared_value<u16>(swizzled(start + offset, span)));
  }
  return values;
}
}  // namespace simulator

template <bool TRANSPOSE_A, bool TRANSPOSE_B, class Sum>
void wgmma(Sum&& sum, u64 a, u64 b, bool keep_sums) {
  std::array<float*, WARP_N / 2> sums;
  for (int index = 0; index < WARP_N / 2; ++index) sums[index] = &sum(index);
  simulator::current->wgmmas.open.push_back([=] {
    const u32 lane = thread_index() % WARP, row = thread_index() % WARPGROUP / WARP * 16 + lane / 4;
    const std::array rows = {simulator::operand_row<TRANSPOSE_A>(a, row),
                             simulator::operand_row<TRANSPOSE_A>(a, row + 8)};
    for (u32 index = 0; index < WARP_N / 4; ++index) {
      const auto column = simulator::operand_row<TRANSPOSE_B>(b, index / 2 * 8 + lane % 4 * 2 + index % 2);
      for (int lower = 0; lower < 2; ++lower) {
        float& total = *sums[index / 2 * 4 + lower * 2 + index % 2];
        double products = 0;
        for (int k = 0; k < 16; ++k) products += double(rows[lower][k]) * column[k];
        total = products + (keep_sums ? total : 0);
      }
    }
  });
}

inline void wgmma_fence() { sync_warp(); }
inline void wgmma_commit() { simulator::current->wgmmas.commit(); }

template <int PENDING>
void wgmma_wait() {
  simulator::current->wgmmas.finish_all_but(PENDING);
  sync_warp();
}

inline void pin_register(float&) {}
