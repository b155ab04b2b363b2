#pragma once
#include "machine.h"

#define KERNEL(threads, blocks_per_sm) void
#define KERNEL_ARGUMENT const

inline u32 thread_index() { return simulator::current->index; }
inline u32 block_index() { return simulator::current->block->index; }
inline u32 cluster_rank() { return simulator::current->block->rank; }
inline u32 warp_uniform(u32 value) { return value; }
inline bool elect_one() { return thread_index() % WARP == 0; }

inline bool sync_and_vote(u32 barrier, u32 threads, bool vote) {
  simulator::require(barrier < 16, "no such named barrier");
  return simulator::meet(simulator::current->block->named[barrier], threads, vote);
}
inline void sync_threads(u32 barrier, u32 threads) { sync_and_vote(barrier, threads, false); }
inline void sync_block() { simulator::meet(simulator::current->block->named[0], simulator::current->block->running); }
inline void sync_warp() { simulator::meet(simulator::current->block->warps[thread_index() / WARP], WARP); }
inline float from_lane_xor(float value, int bits) {
  u32* lanes = simulator::current->block->lane_words;
  lanes[thread_index()] = std::bit_cast<u32>(value);
  sync_warp();
  value = std::bit_cast<float>(lanes[thread_index() ^ bits]);
  sync_warp();
  return value;
}
inline void sync_cluster() {
  simulator::Cluster& cluster = *simulator::current->block->cluster;
  simulator::meet(cluster.rendezvous, cluster.running);
}
inline void sync_cluster_relaxed() { sync_cluster(); }

template <int COUNT> void give_up_registers() {}
template <int COUNT> void claim_registers() {}

inline void await_previous_kernel() { simulator::current->may_touch_memory = true; }
inline void let_next_kernel_start() {}
