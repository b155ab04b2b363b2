// Reductions in which every party leaves its sums, and whichever arrives last finishes. None waits.
#pragma once
#include "reduction/workspace.cuh"

// `last_arrival`: a slot for each party, added in a fixed order.
template <class Work>
struct LastArrival : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&& finish) {
    workspace.write(Work::slot(meeting, meeting.index), sums);
    if (!workspace.arrive_last(meeting.place, meeting.count)) return;
#pragma unroll 1
    for (u32 chunk = 0; chunk < CHUNKS; ++chunk) finish(chunk, sum_slots<Work>(workspace, meeting, chunk));
  }
};

// `atomic`: one slot, zeroed before the launch, that all add to in whatever order they come.
template <MemoryOrder ORDER>
struct AtomicSum : NoReduction {
  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&& finish) {
    sums.for_each_chunk([&](u32 chunk, const Sums& part) {
#pragma unroll
      for (int index = 0; index < SUM_QUADS; ++index)
        atomic_add<ORDER>(workspace.quad(meeting.place, chunk, index), part.quad(index));
    });
    if (!workspace.arrive_last(meeting.place, meeting.count)) return;
    sums.for_each_chunk([&](u32 chunk, Sums& total) { total = workspace.read(meeting.place, chunk); });
    sums.finish_each_chunk(finish);
  }
};
