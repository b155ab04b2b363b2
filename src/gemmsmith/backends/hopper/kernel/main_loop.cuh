// The main loop: how one stage is loaded, and how a run of stages is multiplied.
#pragma once
#include "adapters.cuh"
#include "load/by_threads.cuh"
#include "load/by_tma.cuh"
#include "load/converting.cuh"
#include "load/dequantizing.cuh"
#include "load/gathered.cuh"
#include "load/scales.cuh"
#include "multiply/fp8.cuh"
#include "multiply/ieee.cuh"
#include "multiply/int8.cuh"
#include "multiply/mixed_input.cuh"
#include "multiply/mixed_promoting.cuh"
#include "multiply/plain.cuh"
#include "multiply/split.cuh"
#include "multiply/tf32.cuh"
#include "ptx/barriers.cuh"
#include "ring.cuh"

template <int INDEX, Access = Matrix<INDEX>::ACCESS> struct Loaders { using Loader = ThreadLoader<INDEX>; };
template <int INDEX> struct Loaders<INDEX, Access::tma> { using Loader = TmaLoader<INDEX>; };
template <int INDEX> struct Loaders<INDEX, Access::gathered> {
  using Loader = Conditional<Operand<INDEX>::K_MAJOR, GatherLoader<INDEX>, DepthGatherLoader<INDEX>>;
};
template <int INDEX> struct Loaders<INDEX, Access::dequantized> { using Loader = DequantizingLoader<INDEX>; };
template <int INDEX> using LoaderOf = typename Loaders<INDEX>::Loader;

template <MainLoopKind> struct Multipliers { using Multiply = PlainMultiply; };
template <> struct Multipliers<MainLoopKind::fp8> { using Multiply = Fp8Multiply; };
template <> struct Multipliers<MainLoopKind::int8> { using Multiply = Int8Multiply; };
template <> struct Multipliers<MainLoopKind::split> { using Multiply = SplitMultiply; };
template <> struct Multipliers<MainLoopKind::tf32> { using Multiply = Tf32Multiply; };
template <> struct Multipliers<MainLoopKind::ieee> { using Multiply = IeeeMultiply; };
template <> struct Multipliers<MainLoopKind::mixed_input> {
  static constexpr bool PROMOTES =
      B_IS_FP8 || (Scales<OPERAND_A>::EXIST && !Scales<OPERAND_A>::ARE_BYTES && !is_turned(OPERAND_A));
  using Multiply = Conditional<PROMOTES, MixedPromotingMultiply<OPERAND_A>, MixedInputMultiply>;
};
using Multiply = Multipliers<MAIN_LOOP>::Multiply;

class MainLoop {
  static constexpr int SECOND = PRODUCTS == 2 ? OPERAND_SECOND : OPERAND_B;  // Unused with one product.
  using A = Operand<OPERAND_A>;
  using B = Operand<OPERAND_B>;
  static constexpr bool SCALED = stages_scales(OPERAND_A) || stages_scales(OPERAND_B);
  static constexpr bool ONLY_TMA = A::Source::ACCESS == Access::tma && B::Source::ACCESS == Access::tma;
  static constexpr bool ASYNC_COPIES = LoaderOf<OPERAND_A>::BY_ASYNC_COPY || LoaderOf<OPERAND_B>::BY_ASYNC_COPY;

  template <class Visit>
  DEVICE void for_each_loader(Visit&& visit) const {
    visit(a_), visit(b_);
    if constexpr (PRODUCTS == 2) visit(second_);
  }

 public:
  // One warp that loads both operands and scales cannot keep up with large FP8 tiles. So where the producer is
  // a warpgroup, two more of its warps take the scales.
  static constexpr bool SCALES_APART = SCALED && ONLY_TMA && !LISTED && THREADS - CONSUMER_THREADS == WARPGROUP;
  // Each of these threads arrives once on the stage's barrier. It takes a warp to rewrite a tensor map.
  static constexpr int OPERAND_THREADS = !ONLY_TMA || (LISTED && CONVERTS_B) ? WARPGROUP : LISTED ? WARP : 1;
  static constexpr int SCALE_THREADS = !SCALED ? 0 : SCALES_APART ? 2 * WARP : ONLY_TMA ? WARP : WARPGROUP;
  // Those that call `load` in a role that has the operands.
  static constexpr int LOADING_THREADS =
      CONVERTS_B ? WARPGROUP : SCALED && !SCALES_APART ? SCALE_THREADS : OPERAND_THREADS;

  DEVICE MainLoop(const Arguments& arguments, const Unit& unit, BlockCoords block, u32 thread)
      : a_(arguments, unit, block, thread), b_(arguments, unit, block, thread),
        second_(arguments, PRODUCTS == 2 ? unit : Unit{}, block, thread), a_scales_(arguments, unit, block),
        b_scales_(arguments, unit, block), second_scales_(arguments, unit, block), adapters_(arguments, unit, block) {}

  DEVICE static void prefetch_maps(const Arguments& arguments) {
    if (arguments.grid.k > 0)
      for_each_index<0, FIRST_INPUT>([&]<int INDEX>() { LoaderOf<INDEX>::prefetch_maps(arguments); });
  }

  DEVICE void prefetch(const Unit& unit, u32 step) const {
    for_each_loader([&](const auto& loader) { loader.prefetch(unit, step); });
  }

  // Segments of K differ only in their maps and scales.
  DEVICE void enter_segment(const Arguments& own) { a_scales_.enter_segment(own), b_scales_.enter_segment(own); }

  // Loads the next step of the unit's adapters, and says whether there was one.
  template <LoadRole ROLE>
  DEVICE bool load_adapter(const Arguments& arguments, u32 stage, u32 thread) {
    if (!adapters_.has_next()) return false;
    if (ROLE != LoadRole::scales && leads(thread)) adapters_.load_next(arguments, stage);
    if (ROLE != LoadRole::operands && SCALED) barrier_arrive(Shared::full(stage));  // It has no scales.
    adapters_.skip_next(arguments);
    return true;
  }

  template <LoadRole ROLE>
  DEVICE void load(const TensorMap* maps, u32 step, u32 stage, u32 thread) const {
    constexpr bool SCALES = ROLE != LoadRole::operands && SCALED;
    // 8-bit scales come from device memory too, and would otherwise queue there behind the operands.
    constexpr bool SCALES_FIRST = Scales<OPERAND_A>::ARE_BYTES;
    if constexpr (SCALES && SCALES_FIRST) load_scales(step, stage, thread);
    if constexpr (ROLE != LoadRole::scales) load_operands(maps, step, stage, thread);
    if constexpr (SCALES && !SCALES_FIRST) load_scales(step, stage, thread);
  }

  DEVICE static void convert(u32 stage, u32 thread) {
    if constexpr (CONVERTS_B) Converter<OPERAND_B>::convert(stage, thread);
    if constexpr (CONVERTS_B && DUAL_SIDE == OPERAND_B) Converter<SECOND>::convert(stage, thread);
  }

  DEVICE static void finish_loading() {
    if constexpr (ASYNC_COPIES || SCALED) wait_async_copies();  // A thread must outlive its copies.
  }

  // A stage goes back PREFETCH_GAP steps late, when a wait has shown that its wgmmas are done.
  template <class Reader>
  DEVICE static void accumulate(Accumulators& accum, Reader& ring, u32 adapter_steps, u32 steps,
                                const ThreadCoords& coords) {
    constexpr bool SKIPS_STEPS = BLOCK_SPLITS > 1;
    // To the assembler, undefined accumulators are live from tile to tile, and row sums need their registers between.
    if (SKIPS_STEPS || NEEDS_DEFINED_ACCUM || READS_ROW_SUMS || !Multiply::OVERWRITES || steps == 0) {
      accum = {};
      pin(accum);
      if (steps == 0) return ring.pass_turn();
    }
    Adapters<>::accumulate(accum, ring, adapter_steps, coords);
    Multiply multiply;
    u32 step = 0, stage;
    const auto take_step = [&](bool is_first) {
      stage = ring.acquire();
      if constexpr (ASYNC_COPIES) fence_async_proxy();  // Orders the copies, now landed, before wgmma's reads.
      const auto release = [&] { release_if(PREFETCH_GAP == 1 ? !is_first : step >= PREFETCH_GAP, ring); };
      if (step % BLOCK_SPLITS == (SKIPS_STEPS ? coords.team() : 0))
        return multiply.run(accum, stage, coords, is_first && !SKIPS_STEPS, release);
      wgmma_wait<0>();
      release();
      return true;
    };
    if constexpr (Multiply::FIRST_STEP_APART) {
      ring.agree();
      take_step(true);
#pragma unroll 1
      while (++step < steps) take_step(false);
    } else {
#pragma unroll Multiply::UNROLLED_STEPS
      while (take_step(step == 0) && ++step < steps) {}
    }
    const bool declined = Multiply::MAY_DECLINE && step < steps;
    if (!declined) ring.pass_turn();
    multiply.finish(accum, coords);
    pin(accum);
#pragma unroll 1
    for (u32 held = smaller(step, PREFETCH_GAP); held > 0; --held) release_if(true, ring);
    if constexpr (Multiply::MAY_DECLINE)
      if (declined) take_declined_steps(multiply, accum, ring, stage, steps - step, coords);
  }

 private:
  template <class Reader>
  DEVICE static void release_if(bool is_due, Reader& ring) {
    if constexpr (MAIN_LOOP != MainLoopKind::plain && MAIN_LOOP != MainLoopKind::int8)
      sync_warp();  // Every lane has read what it takes of the stage into its registers.
    if (is_due) ring.release();
  }

  // The first of them is in `stage`.
  template <class Careful, class Reader>
  DEVICE static void take_declined_steps(Careful& multiply, Accumulators& accum, Reader& ring, u32 stage, u32 steps,
                                         const ThreadCoords& coords) {
#pragma unroll 1
    while (true) {
      multiply.run_whatever_the_scales(accum, stage, coords);
      release_if(true, ring);
      if (--steps == 0) break;
      stage = ring.acquire();
      if constexpr (ASYNC_COPIES) fence_async_proxy();
    }
    ring.pass_turn();
    pin(accum);
  }

  // Unless its thread is elected, the assembler wraps each of a warp's TMA instructions in a loop over lanes.
  DEVICE static bool leads(u32 thread) {
    if constexpr (OPERAND_THREADS > 1 || LOADING_THREADS == 1) return thread == 0;
    return (LOADING_THREADS == WARP || warp_uniform(thread / WARP) == 0) && elect_one();
  }

  DEVICE void load_operands(const TensorMap* maps, u32 step, u32 stage, u32 thread) const {
    const u32 full = Shared::full(stage);
    if (leads(thread)) {
      u32 bytes = 0;
      for_each_loader([&](const auto& loader) { bytes += loader.tma_bytes(); });
      if constexpr (ONLY_TMA) barrier_arrive_expecting(full, bytes);
      else barrier_expect(full, bytes);
      for_each_loader([&](const auto& loader) { loader.load_by_tma(maps, step, stage); });
    }
    for_each_loader([&](const auto& loader) { loader.load_by_threads(step, stage, thread); });
    if constexpr (ASYNC_COPIES) barrier_await_async_copies(full);  // Keeps the stage open until they land.
    if constexpr (!ONLY_TMA && !ASYNC_COPIES) fence_async_proxy();  // Orders its stores before wgmma's reads.
    if (!ONLY_TMA || (LISTED && thread > 0)) barrier_arrive(full);
  }

  // The second operand's threads count from the other end, so that its scales mostly fall to another warp.
  DEVICE void load_scales(u32 step, u32 stage, u32 thread) const {
    const u32 opposite = SCALE_THREADS - (thread + 1);
    bool copies = a_scales_.load<SCALE_THREADS>(step, stage, thread);
    copies |= b_scales_.load<SCALE_THREADS>(step, stage, opposite);
    copies |= second_scales_.load<SCALE_THREADS>(step, stage, DUAL_SIDE == 0 ? thread : opposite);
    // The arrivals order the scales before the consumers' reads. One lane speaks for all that copied nothing.
    if (copies || MAIN_LOOP != MainLoopKind::fp8) barrier_arrive_after_async_copies(Shared::full(stage));
    if constexpr (MAIN_LOOP == MainLoopKind::fp8)
      if (const u32 idle = count_bits(warp_votes(!copies)); idle > 0 && thread % WARP == 0)
        barrier_arrive(Shared::full(stage), idle);
  }

  LoaderOf<OPERAND_A> a_;
  LoaderOf<OPERAND_B> b_;
  LoaderOf<SECOND> second_;
  Scales<OPERAND_A> a_scales_;
  Scales<OPERAND_B> b_scales_;
  Scales<OPERAND_SECOND> second_scales_;
  Adapters<> adapters_;
};
