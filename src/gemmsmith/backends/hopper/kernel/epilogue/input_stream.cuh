// Brings the input matrices that TMA can address into the staging buffers, a few chunks ahead of their use.
// A buffer's barrier orders its loads before its reads. The warpgroup's own barrier orders those before the next loads.
#pragma once
#include "epilogue/staging.cuh"
#include "ptx/barriers.cuh"

class InputStream {
  static constexpr u32 BYTES = staging_bytes_before<FIRST_OUTPUT>();

 public:
  DEVICE static void initialize(u32 consumers, u32 lane) {
    if constexpr (BYTES > 0)
      for (u32 index = lane; index < consumers * STAGING_BUFFERS; index += WARP)
        barrier_initialize(Shared::input_barrier(0, index), 1);
  }

  DEVICE void start(const Arguments& arguments, const TensorMap* maps, const ThreadCoords& coords, const Region& slice,
                    u32 first, u32 end) {
    next_ = first, end_ = end;
#pragma unroll 1
    for (int buffer = 0; BYTES > 0 && buffer < STAGING_BUFFERS; ++buffer) request(arguments, maps, coords, slice);
  }

  // Starts the next chunk's loads, if there is one. A buffer must be free.
  DEVICE void request(const Arguments& arguments, const TensorMap* maps, const ThreadCoords& coords,
                      const Region& slice) {
    if (BYTES == 0 || next_ >= end_) return;
    if (coords.thread == 0) {
      const u32 buffer = requested_ % STAGING_BUFFERS, barrier = Shared::input_barrier(coords.consumer, buffer);
      barrier_arrive_expecting(barrier, BYTES);
      for_each_index<FIRST_INPUT, FIRST_OUTPUT>([&]<int INDEX>() {
        if constexpr (Matrix<INDEX>::STAGED)
          StagedChunk<INDEX>::for_each_box(
              arguments, Shared::staging<INDEX>(coords.consumer, buffer), slice.chunk(next_),
              [&](u32 target, Box box) { tma_load(target, maps[INDEX], box, barrier); });
      });
    }
    ++requested_, next_ = Chunk::next_owned(next_);
  }

  // The buffer of the oldest chunk requested, once it has landed.
  DEVICE u32 acquire(const ThreadCoords& coords) {
    if constexpr (BYTES == 0) return 0;
    const u32 buffer = taken_ % STAGING_BUFFERS;
    barrier_wait(Shared::input_barrier(coords.consumer, buffer), taken_++ / STAGING_BUFFERS % 2);
    return buffer;
  }

  // Where another worker finished the tile, lets the loads that nobody needs land.
  DEVICE void finish(const ThreadCoords& coords) {
    if (BYTES == 0 || REDUCTION == ReductionKind::none || taken_ == requested_) return;
    while (taken_ != requested_) acquire(coords);
    coords.sync_warpgroup();  // Every thread has seen these phases before the next ones begin.
  }

 private:
  u32 next_, end_, requested_ = 0, taken_ = 0;
};
