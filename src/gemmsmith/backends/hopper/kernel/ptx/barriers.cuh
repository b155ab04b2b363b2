// PTX: barriers in shared memory that count arrivals and bytes, and the waits on them.
#pragma once
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Every wait on a barrier or a counter goes through here, so a debug build traps where another would hang.
template <class Done>
DEVICE void spin_until(Done&& done) {
  constexpr u64 PATIENCE = 2'000'000'000;
  if constexpr (DEBUG) {
    for (const u64 start = nanoseconds(); !done();)
      if (nanoseconds() - start > PATIENCE) __trap();
  } else {
    while (!done()) {}
  }
}

// A wait on something outside the kernel, which in any build ends it with an error after a while.
template <class Done>
DEVICE void spin_for(u64 timeout_ns, Done&& done) {
  if (done()) return;
  for (const u64 end = nanoseconds() + timeout_ns; !done();) fail_if(nanoseconds() > end);
}

DEVICE void barrier_initialize(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void fence_barrier_initialization() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive_remote(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(barrier, rank)) : "memory");
}
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Holds the current phase open until this thread's `async_copy`s so far have landed.
DEVICE void barrier_await_async_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives for this thread, once its `async_copy`s so far have landed.
DEVICE void barrier_arrive_after_async_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns when the phase of this parity is complete.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  spin_until([&] {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    return done;
  });
}

// Likewise, and acquires what other blocks sent with `send_remote`.
DEVICE void barrier_wait_for_cluster(u32 barrier, u32 parity) {
  spin_until([&] {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                 "  selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    return done;
  });
}
