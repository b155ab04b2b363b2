// `tree`: the peers are the leaves of a binary tree. At each node the first to arrive leaves its
// accumulators and the second carries both on, so none waits. Addition commutes: the bits are the same either way.
#pragma once
#include "reduction/workspace.cuh"

template <class Scheduler>
struct Tree : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers,
                             Finish&& finish) {
#pragma unroll 1
    for (u32 leaves = 1; leaves < peers.count; leaves *= 2) {
      const TreeNode node(peers, leaves);
      if (node.sibling >= peers.count) continue;
      if (!sibling_has_left(workspace, node.lock)) {
        workspace.write(Scheduler::slot(peers, node.subtree), accum);
        if (!workspace.arrive_last(node.lock, 2)) return;
      }
      workspace.add(Scheduler::slot(peers, node.sibling), accum);
    }
    accum.finish_each_chunk(finish);
  }

 private:
  // Saves writing accumulators that nobody would read.
  DEVICE static bool sibling_has_left(const Workspace& workspace, u32 lock) {
    const bool left = workspace.coords.leads_crew() && load_acquire(workspace.counter(lock)) == 1;
    if (left) store_relaxed(workspace.counter(lock), 0);
    return workspace.coords.any_in_crew(left);  // Orders the acquire before every thread's reads.
  }
};
