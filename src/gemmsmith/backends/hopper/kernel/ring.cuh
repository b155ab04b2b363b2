// The ring of stages, and its two ends. A stage's `full` barrier orders its loads before its
// wgmmas; its `empty` barrier orders those wgmmas, in every block that multicasts, before the next loads.
// Where the producer converts a stage that is full, the wgmmas wait for its `converted` barrier instead.
#pragma once
#include "exchange/gather.cuh"
#include "maps.cuh"
#include "ptx/barriers.cuh"
#include "segments.cuh"
#include "shared_memory.cuh"

struct RingCursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void advance(u32 steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

// For one warp.
DEVICE void initialize_ring(u32 loading_arrivals, u32 lane) {
  constexpr int READING_WARPS = CONSUMER_THREADS / WARP / (PINGPONG ? 2 : 1);
#pragma unroll 1
  for (u32 stage = lane; stage < STAGES; stage += WARP) {
    barrier_initialize(Shared::full(stage), loading_arrivals);
    barrier_initialize(Shared::empty(stage), READING_WARPS * MULTICAST_BLOCKS);
    if constexpr (CONVERTS_B) barrier_initialize(Shared::converted(stage), WARPGROUP / WARP);
  }
  if (PINGPONG && lane < 2) barrier_initialize(Shared::turn(lane), READING_WARPS);
}

enum class LoadRole { everything, operands, scales };

// Walks the worker's K steps, across tiles, and loads its role's part of each into the next stage.
template <class Scheduler, class MainLoop, LoadRole ROLE>
class RingWriter {
 public:
  DEVICE RingWriter(const Arguments& arguments, u32 worker, u32 thread)
      : arguments_(arguments), block_(BlockCoords::mine()), scheduler_(arguments.grid, worker, block_.split),
        maps_(arguments, 0), source_(arguments, Unit{}, block_, thread), thread_(thread) {}

  // Finds a step to load, and says whether there is one. In a dense product it touches no global memory.
  DEVICE bool seek() {
    if (step_ == end_ && deferred_ > 0) step_ = first_, end_ = first_ + deferred_, deferred_ = 0;
    while (step_ == end_) {
      Unit unit;
      if (!scheduler_.next(unit)) return false;
      if (unit.steps() > 0) maps_.move_to(unit, thread_);
      source_ = MainLoop(arguments_.of_segment(unit.segment), unit, block_, thread_);
      gate_.approach(arguments_, unit);
      first_ = unit.k_begin, deferred_ = unit.deferred;
      step_ = first_ + deferred_, end_ = unit.k_end;
    }
    return true;
  }

  DEVICE bool load_next() {
    if (!seek()) return false;
    gate_.pass(arguments_);
    barrier_wait(Shared::empty(cursor_.stage), cursor_.parity ^ 1);
    if (!source_.template load_adapter<ROLE>(arguments_, cursor_.stage, thread_)) load_step(step_++);
    cursor_.advance();
    if constexpr (CONVERTS_B)
      if (++unconverted_ > CONVERSION_LAG) convert_oldest();
    return true;
  }

  // A block must outlive its cluster's last arrivals on its barriers, and its multicasts to them.
  DEVICE void drain() {
    if constexpr (CONVERTS_B)
      while (unconverted_ > 0) convert_oldest();
    MainLoop::finish_loading();
    if constexpr (MULTICAST_BLOCKS > 1)
      for (int stage = 0; stage < STAGES; ++stage, cursor_.advance())
        barrier_wait(Shared::empty(cursor_.stage), cursor_.parity ^ 1);
  }

 private:
  // So many loads are in flight behind the stage that is converted. Where the ring is deep enough, that is not the next
  // that the consumers want but the one after, so that they never wait for the producer to get its turn.
  static constexpr u32 AHEAD = STAGES - PREFETCH_GAP, CONVERSION_LAG = AHEAD > 3 ? AHEAD - 3 : AHEAD == 3;

  DEVICE void convert_oldest() {
    barrier_wait(Shared::full(oldest_.stage), oldest_.parity);
    MainLoop::convert(oldest_.stage, thread_);
    fence_async_proxy();  // Orders these stores before wgmma's reads, and before the next load into the stage.
    sync_warp();
    if (thread_ % WARP == 0) barrier_arrive(Shared::converted(oldest_.stage));
    oldest_.advance(), --unconverted_;
  }

  DEVICE void load_step(u32 step) {
    if constexpr (!SUMS_SEGMENTS) return source_.template load<ROLE>(maps_.current(), step, cursor_.stage, thread_);
    const SegmentPlace place = SegmentPlace::of<TILE_K>(arguments_.grid, step);
    const Arguments& own = arguments_.of_segment(place.segment);
    source_.enter_segment(own);
    source_.template load<ROLE>(own.maps, place.index, cursor_.stage, thread_);
  }

  const Arguments& arguments_;
  BlockCoords block_;
  Scheduler scheduler_;
  OperandMaps maps_;
  MainLoop source_;
  Gate gate_;
  u32 thread_, step_ = 0, end_ = 0, first_ = 0, deferred_ = 0, unconverted_ = 0;
  RingCursor cursor_, oldest_;
};

// Pulls the worker's first steps into L2, which is safe while the previous kernel still runs.
template <class Scheduler, class MainLoop>
DEVICE void prefetch_first_steps(const Arguments& arguments, u32 worker) {
  const BlockCoords block = BlockCoords::mine();
  Unit unit;
  if (arguments.prefetch_steps == 0 || !Scheduler(arguments.grid, worker, block.split).next(unit)) return;
  const MainLoop source(arguments.of_segment(unit.segment), unit, block, 0);
#pragma unroll 1
  for (u32 step = unit.deferred; step < smaller(unit.steps(), unit.deferred + arguments.prefetch_steps); ++step)
    source.prefetch(unit, unit.k_begin + step);
}

// `refill` runs after each release. It is how an unspecialised pipeline loads.
template <class Refill>
class RingReader {
 public:
  DEVICE RingReader(const ThreadCoords& coords, Refill refill) : coords_(coords), refill_(refill) {}

  // Says whether the next unit is this team's, and steps over its stages if not.
  DEVICE bool claim(u32 steps) {
    if (!PINGPONG || units_++ % 2 == coords_.team()) return true;
    next_.advance(steps);
    oldest_ = next_.stage;
    return false;
  }

  // Waits until the other ping-pong team has issued its last wgmma.
  // That also keeps a team from mistaking a stage's phase for one a lap later.
  DEVICE void await_turn() {
    if (PINGPONG && units_ > 1) barrier_wait(Shared::turn(coords_.team()), (units_ - 2) / 2 % 2);
  }

  DEVICE void pass_turn() {
    if constexpr (PINGPONG) {
      sync_warp();  // Every lane has seen this turn's phase before the other team can end the next.
      if (coords_.lane() == 0) barrier_arrive(Shared::turn(1 - coords_.team()));
    }
  }

  // Shows the assembler that the warp agrees on the stage, so that descriptors can be in uniform registers.
  DEVICE void agree() {
    next_ = {warp_uniform(next_.stage), warp_uniform(next_.parity)};
    oldest_ = warp_uniform(oldest_);
  }

  DEVICE u32 acquire() {
    const u32 stage = next_.stage;
    barrier_wait(CONVERTS_B ? Shared::converted(stage) : Shared::full(stage), next_.parity);
    next_.advance();
    return stage;
  }

  // Hands back the oldest stage held. Each warp speaks for its own wgmmas alone.
  DEVICE void release() {
    if constexpr (MULTICAST_BLOCKS == 1) {
      if (coords_.lane() == 0) barrier_arrive(Shared::empty(oldest_));
    } else if (coords_.lane() < MULTICAST_BLOCKS) {
      barrier_arrive_remote(Shared::empty(oldest_), coords_.block.split * MULTICAST_BLOCKS + coords_.lane());
    }
    if (++oldest_ == STAGES) oldest_ = 0;
    refill_();
  }

  // For a warpgroup with nothing to multiply.
  DEVICE void let_pass(u32 steps) {
    await_turn();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      acquire();
      sync_warp();  // Every lane has seen this phase before the stage can begin the next.
      release();
    }
    pass_turn();
  }

 private:
  const ThreadCoords& coords_;
  Refill refill_;
  RingCursor next_;
  u32 oldest_ = 0, units_ = 0;
};
