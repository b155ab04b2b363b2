// The skeleton of every kernel. Four parts, chosen at compile time, say what it does:
//   Scheduler  which tile and K range come next      scheduler.cuh, groups.cuh, segments.cuh
//   MainLoop   how a stage is loaded and multiplied  main_loop.cuh, load/, multiply/, adapters.cuh
//   Reduction  how a tile's splits are summed        reduction/
//   Epilogue   what is stored                        epilogue/
// Where rows pass between ranks, the loads and the epilogue also wait and signal, through exchange/.
#include "epilogue/epilogue.cuh"
#include "parts.cuh"
#include "ring.cuh"
#include "main_loop.cuh"

template <class Refill>
DEVICE void consume(const Arguments& arguments, u32 worker, u32 consumer, Refill refill) {
  const ThreadCoords coords{BlockCoords::mine(), consumer, consumer % TEAM_WARPGROUPS, thread_index() % WARPGROUP};
  RingReader ring(coords, refill);
  Epilogue epilogue(arguments, coords);
  Unit unit;
  for (Scheduler scheduler(arguments.grid, worker, coords.block.split); scheduler.next(unit);) {
    const u32 adapter_steps = Adapters<>::steps(arguments, unit);
    if (!ring.claim(adapter_steps + unit.steps())) continue;
    if (GROUPED && REDUCTION == ReductionKind::none && coords.crew_is_outside(unit)) {
      ring.let_pass(unit.steps());  // Most groups end in a tile that is partly empty.
      continue;
    }
    epilogue.load_ahead(unit, Chunk::first_owned(coords.on_chip_split()), CHUNKS);
    ring.await_turn();
    Accumulators accum;
    MainLoop::accumulate(accum, ring, adapter_steps, unit.steps(), coords);
    epilogue.begin();
    // The reduction passes on the chunks that this warpgroup must finish: all, none, or its share.
    Reduction::combine(accum, Workspace(arguments, coords), unit.peers,
                       [&](u32 chunk, const AccumChunk& total) { epilogue.store(chunk, total); });
    epilogue.end();
    if constexpr (REDUCES_ON_CHIP) break;  // The ring is overwritten, so there is no other unit.
    sync_warp();  // Shows the assembler that the warp stays together, so descriptors can be in uniform registers.
  }
  epilogue.finish();
}

// Whether this thread is one of the loading threads of a group that starts at `first_warp`.
DEVICE bool loads_from(u32 first_warp, u32 warp) {
  if constexpr (MainLoop::LOADING_THREADS == 1) return warp == first_warp && elect_one();
  return warp - first_warp < MainLoop::LOADING_THREADS / WARP;
}

template <LoadRole ROLE>
DEVICE void produce(const Arguments& arguments, u32 worker, u32 thread) {
  RingWriter<Scheduler, MainLoop, ROLE> writer(arguments, worker, thread);
  writer.seek();
  follow_previous_kernel();  // Late, so that the first tile is found by then.
  while (writer.load_next()) {}
  writer.drain();
}

DEVICE void run_specialized(const Arguments& arguments, u32 worker, u32 warp) {
  if (warp >= CONSUMER_THREADS / WARP) {
    if constexpr (PRODUCER_REGISTERS > 0) give_up_registers<PRODUCER_REGISTERS>();
    constexpr LoadRole ROLE = MainLoop::SCALES_APART ? LoadRole::operands : LoadRole::everything;
    if (MainLoop::SCALES_APART && warp - (CONSUMER_THREADS / WARP + 1) < MainLoop::SCALE_THREADS / WARP)
      produce<LoadRole::scales>(arguments, worker, thread_index() % WARPGROUP - WARP);
    else if (loads_from(CONSUMER_THREADS / WARP, warp))
      produce<ROLE>(arguments, worker, thread_index() % MainLoop::LOADING_THREADS);
  } else {
    if constexpr (PRODUCER_REGISTERS > 0) claim_registers<CONSUMER_REGISTERS>();
    follow_previous_kernel();
    consume(arguments, worker, warp / 4, [] {});
  }
}

// The first consumer fills the ring, and then loads one stage for each that it releases.
DEVICE void run_unspecialized(const Arguments& arguments, u32 worker, u32 warp) {
  using Writer = RingWriter<Scheduler, MainLoop, LoadRole::everything>;
  Writer writer(arguments, worker, thread_index() % MainLoop::LOADING_THREADS);
  const bool loads = loads_from(0, warp);
  const auto refill = [&] {
    if (loads) writer.load_next();
    sync_warp();  // wgmma needs the warp converged.
  };
  follow_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) refill();
  consume(arguments, worker, warp / 4, refill);
  if (loads) writer.drain();
}

// Until a thread has awaited the previous kernel it may touch no global memory, except to prefetch.
KERNEL(THREADS, BLOCKS_PER_SM) KERNEL_NAME(KERNEL_ARGUMENT SegmentArguments segments) {
  const Arguments& arguments = segments.of_each[0];
  const u32 warp = warp_uniform(thread_index() / WARP), lane = thread_index() % WARP;
  u32 worker = block_index() / CLUSTER_BLOCKS;
  if (warp == 0) {
    initialize_ring(MainLoop::OPERAND_THREADS + MainLoop::SCALE_THREADS, lane);
    Reduction::initialize(lane);
    Epilogue::initialize(CONSUMERS, lane);
    fence_barrier_initialization();  // Orders the barriers' set-up before other blocks and TMA use them.
  } else if (!LISTED && warp == 1 && elect_one()) {
    Adapters<>::prefetch_maps(arguments);
    for (int segment = 0; segment < SEGMENTS; ++segment) MainLoop::prefetch_maps(arguments.of_segment(segment));
    for (int segment = 0; segment < (SIDE_BY_SIDE ? SEGMENTS : 1); ++segment)
      Epilogue::prefetch_maps(arguments.of_segment(segment));
  }
  if constexpr (GROUPED) await_previous_kernel();  // It may have written the offsets.
  if (warp == 2) Tiles::survey(arguments.grid, lane);
  // No thread, here or in the cluster, may use a barrier before it is set up, or the survey before it is done.
  if constexpr (MULTICAST_BLOCKS > 1) sync_cluster_relaxed();
  sync_block();
  if constexpr (!GROUPED)
    if (warp == 0 && elect_one()) prefetch_first_steps<Scheduler, MainLoop>(arguments, worker);
  sync_warp();
  if constexpr (Reduction::WAITS_FOR_WORKERS) worker = take_ticket(arguments.counters, arguments.grid.workers);
  if constexpr (SCATTERS)
    worker = take_ticket(Signals(arguments).tickets(), arguments.grid.workers + arguments.grid.late_workers);

  if constexpr (PIPELINE == Pipeline::unspecialized) run_unspecialized(arguments, worker, warp);
  else run_specialized(arguments, worker, warp);
}

#if SECOND_KERNEL
// The epilogue with no main loop: each block sums and stores one bundle.
KERNEL(WARPGROUP, 4) SECOND_KERNEL_NAME(KERNEL_ARGUMENT SegmentArguments segments) {
  const Arguments& arguments = segments.of_each[0];
  const u32 first = block_index() % BUNDLES * BUNDLE_CHUNKS, slice = block_index() / BUNDLES % SLICES;
  const ThreadCoords coords{BlockCoords::of_rank(slice / TEAM_WARPGROUPS), 0, slice % TEAM_WARPGROUPS, thread_index()};
  const Workspace workspace(arguments, coords);
  Epilogue epilogue(arguments, coords);
  if (coords.thread == 0) Epilogue::prefetch_maps(arguments);
  if (coords.warp() == 0) Epilogue::initialize(1, coords.lane()), fence_barrier_initialization();
  if constexpr (GROUPED) await_previous_kernel();
  if (coords.warp() == 2) Tiles::survey(arguments.grid, coords.lane());
  sync_block();  // No thread may use a barrier before it is set up, or the survey before it is done.
  let_next_kernel_start();  // It will wait for this kernel to end, and this one for the first.
  const u32 tile = block_index() / (BUNDLES * SLICES);
  if (tile >= Tiles::count(arguments.grid)) return;
  Unit unit = Tiles::whole_tile(arguments.grid, tile);
  unit.peers.count = arguments.grid.peers;
  Reduction::await_partials(workspace, unit.peers);
  epilogue.load_ahead(unit, first, first + BUNDLE_CHUNKS);
#pragma unroll 1
  for (u32 place = 0; place < BUNDLE_CHUNKS; ++place) {
    const AccumChunk total = sum_slots<Scheduler, BUNDLE_CHUNKS == 1 ? 96 : 48>(workspace, unit.peers, first + place);
    if (place == 0) epilogue.begin();  // By now the inputs have come.
    epilogue.store(first + place, total);
  }
  epilogue.finish();
  await_previous_kernel();
}
#endif
