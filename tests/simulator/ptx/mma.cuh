#pragma once
#include "ptx/threads.cuh"

constexpr int MMA_N = 8, MMA_K = 8;

inline void mma_fp64(double (&sums)[4], const double (&a)[4], const double (&b)[2]) {
  auto& own = simulator::current->block->lane_fragments[thread_index()];
  own[0] = a, own[1] = b;
  sync_warp();
  const u32 lane = thread_index() % WARP;
  const auto* lanes = &own - lane;
  for (int value = 0; value < 4; ++value)
    for (int k = 0; k < MMA_K; ++k)
      sums[value] += lanes[lane / 4 * 4 + k % 4][0][k / 4 * 2 + value / 2] *
                     lanes[(lane % 4 * 2 + value % 2) * 4 + k % 4][1][k / 4];
  sync_warp();
}
