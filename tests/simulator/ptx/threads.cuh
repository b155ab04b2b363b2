#pragma once
#include "machine.h"

#define KERNEL(threads, blocks_per_sm) void
#define KERNEL_ARGUMENT const

inline u32 thread_index() { return simulator::current->index; }
inline u32 block_index() { return simulator::current->block->index; }
inline u32 cluster_rank() { return simulator::current->block->rank; }
inline u32 warp_uniform(u32 value) { return value; }
inline bool elect_one() { return thread_index() % WARP == 0; }

inline void fail_if(bool has_failed) { simulator::require(!has_failed, "the kernel failed on purpose"); }

inline bool sync_and_vote(u32 barrier, u32 threads, bool vote) {
  simulator::require(barrier < 16, "no such named barrier");
  return simulator::meet(simulator::current->block->named[barrier], threads, vote);
}
inline void sync_threads(u32 barrier, u32 threads) { sync_and_vote(barrier, threads, false); }
inline void sync_block() { simulator::meet(simulator::current->block->named[0], simulator::current->block->running); }
inline void sync_warp() { simulator::meet(simulator::current->block->warps[thread_index() / WARP], WARP); }

namespace simulator {
// Calls `read(words)` with what each lane of the warp has offered.
template <class Read>
u32 exchange_in_warp(u32 word, Read&& read) {
  u32* words = current->block->lane_words;
  words[thread_index()] = word;
  sync_warp();
  word = read(words + thread_index() / WARP * WARP);
  sync_warp();
  return word;
}
}  // namespace simulator

inline u32 from_lane(u32 value, u32 lane) {
  return simulator::exchange_in_warp(value, [&](const u32* words) { return words[lane % WARP]; });
}
inline float from_lane_xor(float value, int bits) {
  return std::bit_cast<float>(from_lane(std::bit_cast<u32>(value), thread_index() ^ bits));
}
inline u32 warp_total(u32 value) {
  return simulator::exchange_in_warp(value, [](const u32* words) {
    u32 total = 0;
    for (int lane = 0; lane < WARP; ++lane) total += words[lane];
    return total;
  });
}
inline u32 warp_votes(bool vote) {
  return simulator::exchange_in_warp(vote, [](const u32* words) {
    u32 votes = 0;
    for (int lane = 0; lane < WARP; ++lane) votes |= words[lane] << lane;
    return votes;
  });
}
inline u32 lanes_alike(u32 value) {
  return simulator::exchange_in_warp(value, [&](const u32* words) {
    u32 lanes = 0;
    for (int lane = 0; lane < WARP; ++lane) lanes |= u32(words[lane] == value) << lane;
    return lanes;
  });
}
inline u32 count_bits(u32 bits) { return std::popcount(bits); }

inline void sync_cluster() {
  simulator::Cluster& cluster = *simulator::current->block->cluster;
  simulator::meet(cluster.rendezvous, cluster.running);
}
inline void sync_cluster_relaxed() { sync_cluster(); }

template <int COUNT> void give_up_registers() {}
template <int COUNT> void claim_registers() {}

inline void await_previous_kernel() { simulator::current->may_touch_memory = true; }
inline void let_next_kernel_start() {}
inline void follow_previous_kernel() { await_previous_kernel(); }
inline void pin_register(auto&) {}
