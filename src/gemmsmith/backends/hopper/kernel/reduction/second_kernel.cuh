// Reductions that only fill slots, and leave the sum and the epilogue to the `finish` kernel.
#pragma once
#include "reduction/workspace.cuh"

// `buffers`: the second kernel waits for the whole of the first.
template <class Scheduler>
struct Buffers : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers, Finish&&) {
    workspace.write(Scheduler::slot(peers, peers.index), accum);
  }

  DEVICE static void await_partials(const Workspace&, const SplitPeers&) { await_previous_kernel(); }
};

// `counted`: the second kernel waits only for its own tile. It starts once every block of the first
// has awaited the kernel before, so those blocks are all running or done, and memory is ours.
template <class Scheduler>
struct CountedBuffers : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers, Finish&&) {
    workspace.write(Scheduler::slot(peers, peers.index), accum);
    workspace.coords.sync_warpgroup();  // Orders every thread's writes before the release.
    if (workspace.coords.thread == 0) count_up(workspace.counter(peers.lock), peers.count + BUNDLES);
  }

  // Readers are counted too, so the counter wraps to zero only when all have seen it.
  DEVICE static void await_partials(const Workspace& workspace, const SplitPeers& peers) {
    workspace.await_count(peers.lock, peers.count);
    if (workspace.coords.thread == 0) count_up_relaxed(workspace.counter(peers.lock), peers.count + BUNDLES);
  }
};
