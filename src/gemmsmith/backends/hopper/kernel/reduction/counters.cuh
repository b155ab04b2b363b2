// Reductions in which every peer leaves its accumulators, and whichever arrives last finishes. None waits.
#pragma once
#include "reduction/workspace.cuh"

// `last_arrival`: a slot for each peer, added in a fixed order.
template <class Scheduler>
struct LastArrival : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers,
                             Finish&& finish) {
    workspace.write(Scheduler::slot(peers, peers.index), accum);
    if (!workspace.arrive_last(peers.lock, peers.count)) return;
#pragma unroll 1
    for (u32 chunk = 0; chunk < CHUNKS; ++chunk) finish(chunk, sum_slots<Scheduler>(workspace, peers, chunk));
  }
};

// `atomic`: one slot, zeroed before the launch, that all add to in whatever order they come.
template <MemoryOrder ORDER>
struct AtomicSum : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers,
                             Finish&& finish) {
    accum.for_each_chunk([&](u32 chunk, const AccumChunk& part) {
#pragma unroll
      for (int index = 0; index < ACCUM_QUADS; ++index)
        atomic_add<ORDER>(workspace.quad(peers.lock, chunk, index), part.quad(index));
    });
    if (!workspace.arrive_last(peers.lock, peers.count)) return;
    accum.for_each_chunk([&](u32 chunk, AccumChunk& total) { total = workspace.read(peers.lock, chunk); });
    accum.finish_each_chunk(finish);
  }
};
