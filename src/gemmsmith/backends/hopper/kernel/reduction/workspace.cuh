// What all reductions share: slots for partial results, counters, and tickets.
//
// Each warpgroup sums only with the warpgroups that hold the same slice of the tile, so a thread reads
// just what its counterparts wrote, and slots keep the accumulators' order with no shuffling.
// A crew arrives as one peer, so that its warpgroups never finish in different blocks.
#pragma once
#include "ptx/atomics.cuh"
#include "ptx/barriers.cuh"
#include "shared_memory.cuh"

class Workspace {
 public:
  const ThreadCoords& coords;

  DEVICE Workspace(const Arguments& arguments, const ThreadCoords& coords) : coords(coords), arguments_(arguments) {}

  DEVICE Quad* quad(u32 slot, u32 chunk, int index) const {
    const u64 slice = u64(slot) * SLICES + coords.slice();
    return arguments_.partials + (slice * CHUNKS + chunk) * ACCUM_QUADS * WARPGROUP + coords.thread + index * WARPGROUP;
  }

  DEVICE void write(u32 slot, u32 chunk, const AccumChunk& accum) const {
#pragma unroll
    for (int index = 0; index < ACCUM_QUADS; ++index) store_in_l2(quad(slot, chunk, index), accum.quad(index));
  }
  DEVICE void write(u32 slot, Accumulators& accum) const {
    accum.for_each_chunk([&](u32 chunk, const AccumChunk& part) { write(slot, chunk, part); });
  }

  DEVICE AccumChunk read(u32 slot, u32 chunk) const {
    AccumChunk accum;
#pragma unroll
    for (int index = 0; index < ACCUM_QUADS; ++index) accum.set_quad(index, load_from_l2(quad(slot, chunk, index)));
    return accum;
  }
  DEVICE void add(u32 slot, Accumulators& accum) const {
    accum.for_each_chunk([&](u32 chunk, AccumChunk& part) { part += read(slot, chunk); });
  }

  // A crew has one, that of its first slice. Counter 0 deals the tickets.
  DEVICE u32* counter(u32 lock) const {
    const u32 slice = coords.slice() - coords.place_in_crew();
    return arguments_.counters + 1 + (u64(lock) * SLICES + slice) * ON_CHIP_SPLITS + coords.on_chip_split();
  }

  // Counts this crew as one of `peers`, and says whether it is the last. That one sees all
  // that the others wrote before they arrived, and leaves the counter at zero.
  DEVICE bool arrive_last(u32 lock, u32 peers) const {
    coords.sync_crew();  // Orders every thread's writes before the release.
    const bool last = coords.leads_crew() && count_up(counter(lock), peers) == peers - 1;
    return coords.any_in_crew(last);  // Orders the acquire before every thread's reads.
  }

  DEVICE void await_count(u32 lock, u32 count) const {
    if (coords.leads_crew()) spin_until([&] { return load_acquire(counter(lock)) >= count; });
    coords.sync_crew();  // Orders the acquire before every thread's reads.
  }

 private:
  const Arguments& arguments_;
};

// One chunk of all peers' slots, added in the order of K with REGISTERS' worth of loads in flight.
template <class Scheduler, int REGISTERS = 48>
DEVICE AccumChunk sum_slots(const Workspace& workspace, const SplitPeers& peers, u32 chunk) {
  constexpr int IN_FLIGHT = larger(1, REGISTERS / ACCUM_VALUES);
  AccumChunk total = workspace.read(Scheduler::slot(peers, 0), chunk);
#pragma unroll 1
  for (u32 first = 1; first < peers.count; first += IN_FLIGHT) {
    AccumChunk parts[IN_FLIGHT];
#pragma unroll
    for (int turn = 0; turn < IN_FLIGHT; ++turn) {
#pragma unroll
      for (float& value : parts[turn].values) value = -0.0f;  // Adding it changes no bit of any sum.
      if (first + turn < peers.count) parts[turn] = workspace.read(Scheduler::slot(peers, first + turn), chunk);
    }
#pragma unroll
    for (const AccumChunk& part : parts) total += part;
  }
  return total;
}

// Numbers the workers in the order in which they started. Blocks are dispatched in no promised
// order, but the holder of a lower ticket is running or done, so waiting for it always ends.
DEVICE u32 take_ticket(u32* counter, u32 workers) {
  await_previous_kernel();
  if (thread_index() == 0 && BlockCoords::mine().rank() == 0) {
    const u32 ticket = count_up_relaxed(counter, workers);
    if constexpr (CLUSTER_BLOCKS == 1) store_shared(Shared::ticket(), ticket);
    else for (int rank = 0; rank < CLUSTER_BLOCKS; ++rank) store_remote(Shared::ticket(), rank, ticket);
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
  DEVICE static void combine(Accumulators& accum, const Workspace&, const SplitPeers&, Finish&& finish) {
    accum.finish_each_chunk(finish);
  }
};
