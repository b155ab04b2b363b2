// `serial` and `linear`: the peers take turns on one slot, in the order of K, and the last finishes.
// Each waits only for the worker with the ticket before its own.
#pragma once
#include "reduction/workspace.cuh"

struct Chain : NoReduction {
  static constexpr bool WAITS_FOR_WORKERS = true;

  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers,
                             Finish&& finish) {
    const ThreadCoords& coords = workspace.coords;
    if (peers.index > 0) {
      workspace.await_count(peers.lock, peers.index);
      workspace.add(peers.lock, accum);
    }
    if (peers.index + 1 < peers.count) {
      workspace.write(peers.lock, accum);
      coords.sync_crew();  // Orders every thread's writes before the release.
      if (coords.leads_crew()) store_release(workspace.counter(peers.lock), peers.index + 1);
      return;
    }
    if (peers.index > 0 && coords.leads_crew()) store_relaxed(workspace.counter(peers.lock), 0);
    accum.finish_each_chunk(finish);
  }
};
