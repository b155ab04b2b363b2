// Adapters: thin 16-bit products that share the accumulator of a quantised one, as LoRA's do.
// Their steps are ADAPTER_K deep, so that each fits a stage that was laid out for codes. The scheduler does not count
// them: the unit that starts a tile's K takes them all, before its own.
#pragma once
#include "load/by_tma.cuh"
#include "multiply/plain.cuh"
#include "ptx/barriers.cuh"

template <bool EXIST = (ADAPTERS > 0), int A_INDEX = ADAPTER_A, int B_INDEX = ADAPTER_B>
struct Adapters {
  DEVICE Adapters(const Arguments&, const Unit&, BlockCoords) {}
  DEVICE static void prefetch_maps(const Arguments&) {}
  DEVICE static u32 steps(const Arguments&, const Unit&) { return 0; }
  DEVICE bool has_next() const { return false; }
  DEVICE void load_next(const Arguments&, u32) {}
  DEVICE void skip_next(const Arguments&) {}
  template <class Reader>
  DEVICE static void accumulate(Accumulators&, Reader&, u32, const ThreadCoords&) {}
};

template <int A_INDEX, int B_INDEX>
class Adapters<true, A_INDEX, B_INDEX> {
  using A = Operand<A_INDEX>;
  using B = Operand<B_INDEX>;
  static_assert(A::Tile::BYTES <= TileA::BYTES && B::Tile::BYTES <= TileB::BYTES);

 public:
  DEVICE Adapters(const Arguments& arguments, const Unit& unit, BlockCoords block)
      : a_(arguments.of_adapter(0), unit, block, 0), b_(arguments.of_adapter(0), unit, block, 0),
        adapter_(are_with(unit) ? 0 : ADAPTERS) {}

  DEVICE static void prefetch_maps(const Arguments& arguments) {
    for (int adapter = 0; adapter < ADAPTERS; ++adapter) {
      TmaLoader<A_INDEX>::prefetch_maps(arguments.of_adapter(adapter));
      TmaLoader<B_INDEX>::prefetch_maps(arguments.of_adapter(adapter));
    }
  }

  DEVICE static u32 steps(const Arguments& arguments, const Unit& unit) {
    u32 count = 0;
    for (int adapter = 0; adapter < ADAPTERS; ++adapter) count += steps_of(arguments, adapter);
    return are_with(unit) ? count : 0;
  }

  DEVICE bool has_next() const { return adapter_ < ADAPTERS; }

  // For one thread, whose arrival on the stage's barrier this makes. `skip_next` must follow.
  DEVICE void load_next(const Arguments& arguments, u32 stage) const {
    const TensorMap* maps = arguments.of_adapter(adapter_).maps;
    barrier_arrive_expecting(Shared::full(stage), a_.tma_bytes() + b_.tma_bytes());
    a_.load_by_tma(maps, step_, stage), b_.load_by_tma(maps, step_, stage);
  }
  DEVICE void skip_next(const Arguments& arguments) {
    if (++step_ == steps_of(arguments, adapter_)) ++adapter_, step_ = 0;
  }

  // It leaves nothing in flight. Of teams that split K, only the first multiplies.
  template <class Reader>
  DEVICE static void accumulate(Accumulators& accum, Reader& ring, u32 steps, const ThreadCoords& coords) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      const u32 stage = ring.acquire();
      if (BLOCK_SPLITS == 1 || coords.team() == 0) multiply(accum, stage, coords);
      sync_warp();  // Every lane has seen this phase before the stage can begin the next.
      ring.release();
    }
  }

 private:
  DEVICE static bool are_with(const Unit& unit) { return unit.k_begin == 0 && unit.k_end > 0; }
  DEVICE static u32 steps_of(const Arguments& arguments, u32 adapter) {
    return ceil_div(arguments.of_adapter(adapter).grid.k, ADAPTER_K);
  }

  DEVICE static void multiply(Accumulators& accum, u32 stage, const ThreadCoords& coords) {
    wgmma_fence();  // Orders earlier register accesses to the accumulators before the wgmmas.
#pragma unroll
    for (int k = 0; k < ADAPTER_K; k += WGMMA_K)
      for_each_wgmma(
          [&]<int, int ROW_BLOCK>() { multiply_from_stage<A, B, 0, ROW_BLOCK>(accum, stage, coords, k, true); });
    wgmma_commit();
    wgmma_wait<0>();
    pin(accum);
  }

  TmaLoader<A_INDEX> a_;
  TmaLoader<B_INDEX> b_;
  u32 adapter_, step_ = 0;
};
