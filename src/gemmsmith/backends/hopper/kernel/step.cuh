// The step part for 16-bit operands: how one stage is loaded, and how a run of stages is multiplied.
#pragma once
#include "operand.cuh"
#include "ptx/barriers.cuh"

class Step {
  using A = Operand<OPERAND_A>;
  using B = Operand<OPERAND_B>;
  using Twin = Operand<PRODUCTS == 2 ? OPERAND_TWIN : OPERAND_B>;  // Unused with one product.
  static constexpr int TMA_BYTES = A::TMA_BYTES + B::TMA_BYTES + (PRODUCTS - 1) * Twin::TMA_BYTES;
  static constexpr bool ASYNC_COPIES = A::BY_ASYNC_COPY || B::BY_ASYNC_COPY;

  template <class Visit>
  DEVICE void for_each_operand(Visit&& visit) const {
    visit(a_), visit(b_);
    if constexpr (PRODUCTS == 2) visit(twin_);
  }

 public:
  // The threads that call `load`. Each arrives once on the stage's barrier.
  static constexpr int LOADING_THREADS = A::BY_TMA && B::BY_TMA ? 1 : WARPGROUP;

  DEVICE Step(const Arguments& arguments, const Unit& unit, BlockSeat block)
      : a_(arguments, unit, block), b_(arguments, unit, block), twin_(arguments, unit, block) {}

  DEVICE static void prefetch_maps(const Arguments& arguments) {
    if (arguments.k > 0) for_each_index<0, FIRST_INPUT>([&]<int INDEX>() { Operand<INDEX>::prefetch_map(arguments); });
  }

  DEVICE void prefetch(const Unit& unit, u32 step) const {
    for_each_operand([&](const auto& operand) { operand.prefetch(unit, step); });
  }

  DEVICE void load(u32 step, u32 stage, u32 thread) const {
    const u32 full = Shared::full(stage);
    if constexpr (LOADING_THREADS == 1) barrier_arrive_expecting(full, TMA_BYTES);
    else if (TMA_BYTES > 0 && thread == 0) barrier_expect(full, TMA_BYTES);
    if (thread == 0) for_each_operand([&](const auto& operand) { operand.load_by_tma(step, stage); });
    if constexpr (LOADING_THREADS > 1) {
      for_each_operand([&](const auto& operand) { operand.load_by_threads(step, stage, thread); });
      if constexpr (ASYNC_COPIES) barrier_await_async_copies(full);  // Keeps the stage open until they land.
      else fence_async_proxy();  // Orders this thread's stores before wgmma's reads.
      barrier_arrive(full);
    }
  }

  DEVICE static void finish_loading() {
    if constexpr (ASYNC_COPIES) wait_async_copies();  // A thread must outlive its copies.
  }

  // A stage goes back PREFETCH_GAP steps late, when the wait has shown that its wgmmas are done.
  template <class Reader>
  DEVICE static void accumulate(Accumulators& sums, Reader& ring, u32 steps, const Seat& seat) {
    constexpr bool SKIPS_STEPS = BLOCK_SPLITS > 1;
    if (SKIPS_STEPS || NEEDS_DEFINED_SUMS || steps == 0) {  // Otherwise the first wgmma overwrites the sums.
      sums = {};
      pin(sums);
      if (steps == 0) return ring.pass_turn();
    }
    u32 step = 0;
#pragma unroll 1
    do {
      const u32 stage = ring.acquire();
      if constexpr (ASYNC_COPIES) fence_async_proxy();  // Orders the copies, now landed, before wgmma's reads.
      if (step % BLOCK_SPLITS == (SKIPS_STEPS ? seat.team() : 0)) {
        wgmma_fence();  // Orders earlier register accesses to the sums before the wgmmas.
        multiply(sums, stage, seat, SKIPS_STEPS || step > 0);
        wgmma_commit();
        wgmma_wait<PREFETCH_GAP>();
      } else {
        wgmma_wait<0>();
      }
      if (step >= PREFETCH_GAP) ring.release();
    } while (++step < steps);
    ring.pass_turn();
    wgmma_wait<0>();
    pin(sums);
#pragma unroll 1
    for (u32 held = smaller(steps, PREFETCH_GAP); held > 0; --held) ring.release();
  }

 private:
  DEVICE static void multiply(Accumulators& sums, u32 stage, const Seat& seat, bool keep_sums) {
    const u64 twin = Twin::descriptor(stage, seat);
#pragma unroll
    for (int k = 0; k < TILE_K; k += WGMMA_K) {
#pragma unroll
      for (int index = 0; index < PRODUCTS * WARP_M / WGMMA_M; ++index) {
        const int product = index % PRODUCTS, row_block = index / PRODUCTS;
        const u64 a = product == 1 && TWIN_OF == OPERAND_A ? twin : A::descriptor(stage, seat);
        const u64 b = product == 1 && TWIN_OF == OPERAND_B ? twin : B::descriptor(stage, seat);
        wgmma<!A::K_MAJOR, !B::K_MAJOR>([&](int value) -> float& { return sums.of_wgmma(product, row_block, value); },
                                        advance_descriptor(a, A::distance(row_block * WGMMA_M, k)),
                                        advance_descriptor(b, B::distance(0, k)), keep_sums || k > 0);
      }
    }
  }

  // Keeps the compiler from moving accesses to the sums across a wgmma wait.
  DEVICE static void pin(Accumulators& sums) {
    sums.for_each_chunk([](int, Sums& chunk) {
#pragma unroll
      for (float& value : chunk.values) pin_register(value);
    });
  }

  A a_;
  B b_;
  Twin twin_;
};
