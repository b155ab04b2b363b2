// PTX: a thread's identity, barriers among threads, registers and dependent launch.
#pragma once
#include "types.cuh"

#define KERNEL(threads, blocks_per_sm) extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
#define KERNEL_ARGUMENT const __grid_constant__

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Tells the compiler that the warp agrees on a value, so that it may live in a uniform register.
DEVICE u32 warp_uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

DEVICE float from_lane_xor(float value, int bits) { return __shfl_xor_sync(~0u, value, bits); }
DEVICE u32 from_lane(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane % WARP); }
DEVICE u32 warp_total(u32 value) { return __reduce_add_sync(~0u, value); }

// A bit for each lane that voted true.
DEVICE u32 warp_votes(bool vote) { return __ballot_sync(~0u, vote); }
// A bit for each lane that has this lane's value.
DEVICE u32 lanes_alike(u32 value) { return __match_any_sync(~0u, value); }
DEVICE u32 count_bits(u32 bits) { return __popc(bits); }

// True in one lane of a converged warp, always the same.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Ends the kernel with an error, by a store to address zero. After `trap`, the assembler would give a consumer only the
// registers that the block starts with.
DEVICE void fail_if(bool has_failed) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], 0; }" ::"r"(u32(has_failed)), "l"(0ull));
}

DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }

DEVICE void sync_threads(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Whether any of the threads voted true.
DEVICE bool sync_and_vote(u32 barrier, u32 threads, bool vote) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(barrier), "r"(threads), "r"(u32(vote)) : "memory");
  return any;
}

// Both wait for every thread of the cluster that has not exited. The relaxed one publishes no writes.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int COUNT>
DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The compiler must have the value in a register here, and moves no use of it across.
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// Returns when the kernel before this one in the stream has ended and its writes are visible.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// The next kernel may start once every block has said so, or exited.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// In this order, so that the next kernel never runs beside the one before this.
DEVICE void follow_previous_kernel() {
  await_previous_kernel();
  let_next_kernel_start();
}
