// Reductions that only fill slots, and leave the sum and the epilogue to the `finish` kernel.
#pragma once
#include "reduction/workspace.cuh"

// `buffers`: the second kernel waits for the whole of the first.
template <class Work>
struct Buffers : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&&) {
    workspace.write(Work::slot(meeting, meeting.index), sums);
  }

  DEVICE static void await_partial_sums(const Workspace&, const Meeting&) { await_previous_kernel(); }
};

// `counted`: the second kernel waits only for its own tile. It starts once every block of the first
// has awaited the kernel before, so those blocks are all running or done, and memory is ours.
template <class Work>
struct CountedBuffers : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&&) {
    workspace.write(Work::slot(meeting, meeting.index), sums);
    workspace.seat.sync_warpgroup();  // Orders every thread's writes before the release.
    if (workspace.seat.thread == 0) count_up(workspace.counter(meeting.place), meeting.count + BUNDLES);
  }

  // Readers are counted too, so the counter wraps to zero only when all have seen it.
  DEVICE static void await_partial_sums(const Workspace& workspace, const Meeting& meeting) {
    workspace.await_count(meeting.place, meeting.count);
    if (workspace.seat.thread == 0) count_up_relaxed(workspace.counter(meeting.place), meeting.count + BUNDLES);
  }
};
