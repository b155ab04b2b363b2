// `cluster` and `local`: the splits of one worker sum in shared memory. Each owns every
// ON_CHIP_SPLITS-th bundle and is sent the others' parts of it. Inboxes overwrite the ring, so a
// worker has one unit only. If several workers share the tile, the last to arrive sums a second level.
#pragma once
#include "reduction/workspace.cuh"

// The splits are blocks of a cluster, and send through distributed shared memory.
struct BetweenBlocks {
  DEVICE static void initialize(u32 lane) {
    if (lane < CONSUMERS) barrier_initialize(Shared::inbox_barrier(lane), 1);
  }

  DEVICE static void open(const Seat& seat, u32 chunks_owned) {
    const u32 incoming_bytes = chunks_owned * (CLUSTER_SPLITS - 1) * Shared::SUM_BYTES;
    if (seat.thread == 0) barrier_arrive_expecting(Shared::inbox_barrier(seat.consumer), incoming_bytes);
    sync_cluster_relaxed();  // Every block has started, and is done with its ring. Producers have exited.
  }

  DEVICE static void send(const Seat& seat, u32 owner, u32 offset, const Quad& quad) {
    const u32 address = Shared::inbox(seat.consumer) + offset;
    const u32 rank = BlockSeat{seat.block.row, seat.block.column, owner}.rank();
    if (owner == seat.block.split) store_shared_quad(address, quad);
    else send_to_peer(address, rank, quad, Shared::inbox_barrier(seat.consumer));
  }

  // Also keeps the block alive until all that is sent to it has landed.
  DEVICE static void receive(const Seat& seat) { barrier_wait_for_peers(Shared::inbox_barrier(seat.consumer), 0); }
};

// The splits are teams of one block.
struct BetweenTeams {
  DEVICE static void initialize(u32) {}
  DEVICE static void open(const Seat& seat, u32) { seat.sync_consumers(); }  // Every team is done with the ring.
  DEVICE static void send(const Seat& seat, u32 owner, u32 offset, const Quad& quad) {
    store_shared_quad(Shared::inbox(owner * TEAM_WARPGROUPS + seat.member) + offset, quad);
  }
  DEVICE static void receive(const Seat& seat) { seat.sync_consumers(); }  // Orders all sends before the sums.
};

template <class Work, class Exchange>
struct OnChip : NoReduction {
  DEVICE static void initialize(u32 lane) { Exchange::initialize(lane); }

  template <class Finish>
  DEVICE static void combine(Accumulators& sums, const Workspace& workspace, const Meeting& meeting, Finish&& finish) {
    const Seat& seat = workspace.seat;
    const u32 split = seat.on_chip_split();
    Exchange::open(seat, (BUNDLES + ON_CHIP_SPLITS - 1 - split) / ON_CHIP_SPLITS * BUNDLE_CHUNKS);
    sums.for_each_chunk([&](u32 chunk, const Sums& part) {
#pragma unroll
      for (int index = 0; index < SUM_QUADS; ++index)
        Exchange::send(seat, Chunk::owner(chunk), offset(seat, chunk, split, index), part.quad(index));
    });
    Exchange::receive(seat);
    if (split >= BUNDLES) return;

    const bool second_level = meeting.count > 1;
    if (second_level) {
#pragma unroll 1
      for (u32 chunk = Chunk::first_owned(split); chunk < CHUNKS; chunk = Chunk::next_owned(chunk))
        workspace.write(Work::slot(meeting, meeting.index), chunk, sum_inbox(seat, chunk));
      if (!workspace.arrive_last(meeting.place, meeting.count)) return;
    }
#pragma unroll 1
    for (u32 chunk = Chunk::first_owned(split); chunk < CHUNKS; chunk = Chunk::next_owned(chunk))
      finish(chunk, second_level ? sum_slots<Work>(workspace, meeting, chunk) : sum_inbox(seat, chunk));
  }

 private:
  DEVICE static u32 offset(const Seat& seat, u32 chunk, u32 sender, int index) {
    const u32 among_owned = chunk / (BUNDLE_CHUNKS * ON_CHIP_SPLITS) * BUNDLE_CHUNKS + chunk % BUNDLE_CHUNKS;
    const u32 part = among_owned * ON_CHIP_SPLITS + sender;
    return part * Shared::SUM_BYTES + (index * WARPGROUP + seat.thread) * sizeof(Quad);
  }

  DEVICE static Sums sum_inbox(const Seat& seat, u32 chunk) {
    Sums total, part;
#pragma unroll
    for (int sender = 0; sender < ON_CHIP_SPLITS; ++sender) {
#pragma unroll
      for (int index = 0; index < SUM_QUADS; ++index)
        part.set_quad(index, load_shared_quad(Shared::inbox(seat.consumer) + offset(seat, chunk, sender, index)));
      if (sender == 0) total = part;
      else total += part;
    }
    return total;
  }
};
