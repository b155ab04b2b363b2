// `tree`: the parties are the leaves of a binary tree. At each node the first to arrive leaves its
// sums and the second carries both on, so none waits. Addition commutes: the bits are the same either way.
#pragma once
#include "reduction/workspace.cuh"

template <class Work>
struct Tree : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&& finish) {
#pragma unroll 1
    for (u32 leaves = 1; leaves < meeting.count; leaves *= 2) {
      const TreeNode node(meeting, leaves);
      if (node.sibling >= meeting.count) continue;
      if (!sibling_has_left(workspace, node.place)) {
        workspace.write(Work::slot(meeting, node.own), sums);
        if (!workspace.arrive_last(node.place, 2)) return;
      }
      workspace.add(Work::slot(meeting, node.sibling), sums);
    }
    sums.finish_each_chunk(finish);
  }

 private:
  // Saves writing sums that nobody would read.
  DEVICE static bool sibling_has_left(const Workspace& workspace, u32 place) {
    const bool left = workspace.seat.leads_crew() && load_acquire(workspace.counter(place)) == 1;
    if (left) store_relaxed(workspace.counter(place), 0);
    return workspace.seat.any_in_crew(left);  // Orders the acquire before every thread's reads.
  }
};
