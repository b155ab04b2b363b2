// `serial` and `linear`: the parties take turns on one slot, in the order of K, and the last finishes.
// Each waits only for the worker with the ticket before its own.
#pragma once
#include "reduction/workspace.cuh"

struct Chain : NoReduction {
  static constexpr bool WAITS_FOR_WORKERS = true;

  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&& finish) {
    const Seat& seat = workspace.seat;
    if (meeting.index > 0) {
      workspace.await_count(meeting.place, meeting.index);
      workspace.add(meeting.place, sums);
    }
    if (meeting.index + 1 < meeting.count) {
      workspace.write(meeting.place, sums);
      seat.sync_crew();  // Orders every thread's writes before the release.
      if (seat.leads_crew()) store_release(workspace.counter(meeting.place), meeting.index + 1);
      return;
    }
    if (meeting.index > 0 && seat.leads_crew()) store_relaxed(workspace.counter(meeting.place), 0);
    sums.finish_each_chunk(finish);
  }
};
