// What all reductions share: slots for partial sums, counters, and tickets.
//
// Each warpgroup meets only the warpgroups that hold the same slice of the tile, so a thread reads
// just what its counterparts wrote, and slots keep the accumulators' order with no shuffling.
// A crew arrives as one party, so that its warpgroups never finish in different blocks.
#pragma once
#include "ptx/atomics.cuh"
#include "ptx/barriers.cuh"
#include "shared_memory.cuh"

class Workspace {
 public:
  const Seat& seat;

  DEVICE Workspace(const Arguments& arguments, const Seat& seat) : seat(seat), arguments_(arguments) {}

  DEVICE Quad* quad(u32 slot, u32 chunk, int index) const {
    const u64 slice = u64(slot) * SLICES + seat.slice();
    return arguments_.partial_sums + (slice * CHUNKS + chunk) * SUM_QUADS * WARPGROUP + seat.thread + index * WARPGROUP;
  }

  DEVICE void write(u32 slot, u32 chunk, const Sums& sums) const {
#pragma unroll
    for (int index = 0; index < SUM_QUADS; ++index) store_in_l2(quad(slot, chunk, index), sums.quad(index));
  }
  DEVICE void write(u32 slot, Accumulators& sums) const {
    sums.for_each_chunk([&](u32 chunk, const Sums& part) { write(slot, chunk, part); });
  }

  DEVICE Sums read(u32 slot, u32 chunk) const {
    Sums sums;
#pragma unroll
    for (int index = 0; index < SUM_QUADS; ++index) sums.set_quad(index, load_from_l2(quad(slot, chunk, index)));
    return sums;
  }
  DEVICE void add(u32 slot, Accumulators& sums) const {
    sums.for_each_chunk([&](u32 chunk, Sums& part) { part += read(slot, chunk); });
  }

  // A crew has one, that of its first slice. Counter 0 deals the tickets.
  DEVICE u32* counter(u32 place) const {
    const u32 slice = seat.slice() - seat.place_in_crew();
    return arguments_.counters + 1 + (u64(place) * SLICES + slice) * ON_CHIP_SPLITS + seat.on_chip_split();
  }

  // Counts this crew as one of `parties`, and says whether it is the last. That one sees all
  // that the others wrote before they arrived, and leaves the counter at zero.
  DEVICE bool arrive_last(u32 place, u32 parties) const {
    seat.sync_crew();  // Orders every thread's writes before the release.
    const bool last = seat.leads_crew() && count_up(counter(place), parties) == parties - 1;
    return seat.any_in_crew(last);  // Orders the acquire before every thread's reads.
  }

  DEVICE void await_count(u32 place, u32 count) const {
    if (seat.leads_crew()) spin_until([&] { return load_acquire(counter(place)) >= count; });
    seat.sync_crew();  // Orders the acquire before every thread's reads.
  }

 private:
  const Arguments& arguments_;
};

// One chunk of all parties' slots, added in the order of K with REGISTERS' worth of loads in flight.
template <class Work, int REGISTERS = 48>
DEVICE Sums sum_slots(const Workspace& workspace, const Meeting& meeting, u32 chunk) {
  constexpr int IN_FLIGHT = larger(1, REGISTERS / SUM_VALUES);
  Sums total = workspace.read(Work::slot(meeting, 0), chunk);
#pragma unroll 1
  for (u32 first = 1; first < meeting.count; first += IN_FLIGHT) {
    Sums parts[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
#pragma unroll
      for (float& value : parts[turn].values) value = -0.0f;  // Adding it changes no bit of any sum.
      if (first + turn < meeting.count) parts[turn] = workspace.read(Work::slot(meeting, first + turn), chunk);
    }
#pragma unroll
    for (const Sums& part : parts) total += part;
  }
  return total;
}

// Numbers the workers in the order in which they started. Blocks are dispatched in no promised
// order, but the holder of a lower ticket is running or done, so waiting for it always ends.
DEVICE u32 take_ticket(const Arguments& arguments) {
  await_previous_kernel();
  if (thread_index() == 0 && BlockSeat::mine().rank() == 0) {
    const u32 ticket = count_up_relaxed(arguments.counters, arguments.grid.workers);
    if constexpr (CLUSTER_BLOCKS == 1) store_shared(Shared::ticket(), ticket);
    else for (int rank = 0; rank < CLUSTER_BLOCKS; ++rank) store_in_peer(Shared::ticket(), rank, ticket);
  }
  // Orders the store before every thread's load.
  if constexpr (CLUSTER_BLOCKS == 1) sync_block();
  else sync_cluster();
  return warp_uniform(load_shared<4>(Shared::ticket()));
}

// The shape of a reduction, and what runs when K is not shared.
struct NoReduction {
  static constexpr bool WAITS_FOR_WORKERS = false;

  // For one warp, before the block's first barrier.
  DEVICE static void initialize(u32 /*lane*/) {}

  // Calls `finish(chunk, total)`, from the whole crew, for each chunk that it must store.
  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace&, const Meeting&, Finish&& finish) {
    sums.finish_each_chunk(finish);
  }
};
