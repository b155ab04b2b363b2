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

  DEVICE static void open(const ThreadCoords& coords, u32 chunks_owned) {
    const u32 incoming_bytes = chunks_owned * (CLUSTER_SPLITS - 1) * Shared::ACCUM_BYTES;
    if (coords.thread == 0) barrier_arrive_expecting(Shared::inbox_barrier(coords.consumer), incoming_bytes);
    sync_cluster_relaxed();  // Every block has started, and is done with its ring. Producers have exited.
  }

  DEVICE static void send(const ThreadCoords& coords, u32 owner, u32 offset, const Quad& quad) {
    const u32 address = Shared::inbox(coords.consumer) + offset;
    const u32 rank = BlockCoords{coords.block.row, coords.block.column, owner}.rank();
    if (owner == coords.block.split) store_shared_quad(address, quad);
    else send_remote(address, rank, quad, Shared::inbox_barrier(coords.consumer));
  }

  // Also keeps the block alive until all that is sent to it has landed.
  DEVICE static void receive(const ThreadCoords& coords) {
    barrier_wait_for_cluster(Shared::inbox_barrier(coords.consumer), 0);
  }
};

// The splits are teams of one block.
struct BetweenTeams {
  DEVICE static void initialize(u32) {}
  DEVICE static void open(const ThreadCoords& coords, u32) { coords.sync_consumers(); }  // All are done with the ring.
  DEVICE static void send(const ThreadCoords& coords, u32 owner, u32 offset, const Quad& quad) {
    store_shared_quad(Shared::inbox(owner * TEAM_WARPGROUPS + coords.member) + offset, quad);
  }
  DEVICE static void receive(const ThreadCoords& coords) { coords.sync_consumers(); }  // Orders sends before reads.
};

template <class Scheduler, class Exchange>
struct OnChip : NoReduction {
  DEVICE static void initialize(u32 lane) { Exchange::initialize(lane); }

  template <class Finish>
  DEVICE static void combine(Accumulators& accum, const Workspace& workspace, const SplitPeers& peers,
                             Finish&& finish) {
    const ThreadCoords& coords = workspace.coords;
    const u32 split = coords.on_chip_split();
    Exchange::open(coords, (BUNDLES + ON_CHIP_SPLITS - 1 - split) / ON_CHIP_SPLITS * BUNDLE_CHUNKS);
    accum.for_each_chunk([&](u32 chunk, const AccumChunk& part) {
#pragma unroll
      for (int index = 0; index < ACCUM_QUADS; ++index)
        Exchange::send(coords, Chunk::owner(chunk), offset(coords, chunk, split, index), part.quad(index));
    });
    Exchange::receive(coords);
    if (split >= BUNDLES) return;

    const bool second_level = peers.count > 1;
    if (second_level) {
#pragma unroll 1
      for (u32 chunk = Chunk::first_owned(split); chunk < CHUNKS; chunk = Chunk::next_owned(chunk))
        workspace.write(Scheduler::slot(peers, peers.index), chunk, sum_inbox(coords, chunk));
      if (!workspace.arrive_last(peers.lock, peers.count)) return;
    }
#pragma unroll 1
    for (u32 chunk = Chunk::first_owned(split); chunk < CHUNKS; chunk = Chunk::next_owned(chunk))
      finish(chunk, second_level ? sum_slots<Scheduler>(workspace, peers, chunk) : sum_inbox(coords, chunk));
  }

 private:
  DEVICE static u32 offset(const ThreadCoords& coords, u32 chunk, u32 sender, int index) {
    const u32 among_owned = chunk / (BUNDLE_CHUNKS * ON_CHIP_SPLITS) * BUNDLE_CHUNKS + chunk % BUNDLE_CHUNKS;
    const u32 part = among_owned * ON_CHIP_SPLITS + sender;
    return part * Shared::ACCUM_BYTES + (index * WARPGROUP + coords.thread) * sizeof(Quad);
  }

  DEVICE static AccumChunk sum_inbox(const ThreadCoords& coords, u32 chunk) {
    AccumChunk total, part;
#pragma unroll
    for (int sender = 0; sender < ON_CHIP_SPLITS; ++sender) {
#pragma unroll
      for (int index = 0; index < ACCUM_QUADS; ++index)
        part.set_quad(index, load_shared_quad(Shared::inbox(coords.consumer) + offset(coords, chunk, sender, index)));
      if (sender == 0) total = part;
      else total += part;
    }
    return total;
  }
};
