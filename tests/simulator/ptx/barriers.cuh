#pragma once
#include "ptx/memory.cuh"

template <class Done>
void spin_until(Done&& done) {
  simulator::Thread* self = simulator::current;
  simulator::wait_until([&] {
    simulator::Thread* outer = std::exchange(simulator::current, self);
    const bool result = done();
    simulator::current = outer;
    return result;
  });
}

template <class Done>
void spin_for(u64, Done&& done) { spin_until(done); }

inline void barrier_initialize(u32 barrier, u32 arrivals) { simulator::set_up_barrier(barrier, arrivals); }
inline void fence_barrier_initialization() {}
inline void barrier_arrive(u32 barrier, u32 arrivals = 1) {
  simulator::update_barrier(*simulator::current->block, barrier, arrivals, 0);
}
inline void barrier_arrive_remote(u32 barrier, u32 rank) {
  simulator::update_barrier(simulator::remote(rank), barrier, 1, 0);
}
inline void barrier_expect(u32 barrier, u32 bytes) {
  simulator::update_barrier(*simulator::current->block, barrier, 0, bytes);
}
inline void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  simulator::update_barrier(*simulator::current->block, barrier, 1, bytes);
}

inline void barrier_arrive_after_async_copies(u32 barrier) {
  simulator::Block& block = *simulator::current->block;
  simulator::in_flight.push_back([&block, barrier, copies = std::exchange(simulator::current->copies.open, {})] {
    for (const simulator::Action& copy : copies) copy();
    simulator::update_barrier(block, barrier, 1, 0);
  });
}
inline void barrier_await_async_copies(u32 barrier) {
  simulator::update_barrier(*simulator::current->block, barrier, -1, 0);
  barrier_arrive_after_async_copies(barrier);
}

inline void barrier_wait(u32 barrier, u32 parity) { simulator::wait_on_barrier(barrier, parity); }
inline void barrier_wait_for_cluster(u32 barrier, u32 parity) { barrier_wait(barrier, parity); }
