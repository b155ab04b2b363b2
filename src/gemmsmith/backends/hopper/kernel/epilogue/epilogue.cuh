// The epilogue part: runs the printed graph on a chunk of finished sums, and stores its outputs.
// Each consumer warpgroup has its own, and needs no other warpgroup.
#pragma once
#include "epilogue/functions.cuh"
#include "epilogue/inputs.cuh"
#include "epilogue/outputs.cuh"
#include "expression.cuh"

class Epilogue {
  // All outputs leave the same way.
  static constexpr Access STORE = Matrix<FIRST_OUTPUT>::ACCESS;

 public:
  DEVICE Epilogue(const Arguments& arguments, const Seat& seat) : arguments_(arguments), seat_(seat) {}

  DEVICE static void prefetch_maps(const Arguments& arguments) {
    if constexpr (STORE == Access::tma)
      for (int index = FIRST_OUTPUT; index < TENSORS; ++index) tma_prefetch_map(arguments.tensors[index].map);
  }

  // Before the main loop: starts the loads of the inputs.
  DEVICE void load_ahead(const Unit& unit) {
    const Region output{unit.batch, 0, 0, int(arguments_.m), int(arguments_.n)};
    slice_ = output.shifted(seat_.block.first_row(unit) + seat_.row_in_tile(),
                            seat_.block.first_column(unit) + seat_.column_in_tile());
    inputs_.for_each([&](auto& input, int) { input.load_ahead(arguments_, seat_, slice_); });
  }

  // After the main loop, before the first `store`.
  DEVICE void begin() {
    if constexpr (Shared::VECTOR_BYTES > 0) {
      seat_.sync_warpgroup();  // The previous tile's vectors have been read.
      inputs_.for_each([&](auto& input, int) { input.begin(seat_); });
      seat_.sync_warpgroup();  // Orders the new ones' stores before their reads.
    }
  }

  DEVICE void store(u32 chunk, const Chunk& sums) {
    const Region region = slice_.shifted(Chunk::first_row(chunk), Chunk::first_column(chunk));
    Chunk inputs[larger(INPUTS, 1)], outputs[OUTPUTS];
    inputs_.for_each([&](auto& input, int number) { inputs[number] = input.read(arguments_, seat_, chunk, region); });
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value) evaluate(sums, inputs, arguments_.scalars, outputs, value);

    if constexpr (STORE == Access::direct)
      for_each_output([&]<int INDEX>() { Output<INDEX>::store_directly(arguments_, seat_, region, outputs[INDEX - FIRST_OUTPUT]); });
    else store_staged(region, outputs);
  }

  // Shared memory must outlive TMA's reads of it.
  DEVICE void drain() const {
    if (STORE == Access::tma && seat_.thread == 0) tma_wait_until_read<0>();
  }

 private:
  template <class Body>
  DEVICE static void for_each_output(Body&& body) { for_each_index<FIRST_OUTPUT, TENSORS>(body); }

  template <int INDEX>
  DEVICE u32 staging() const { return Shared::staging<INDEX>(seat_.consumer, buffer_); }

  DEVICE void store_staged(const Region& region, const Chunk (&outputs)[OUTPUTS]) {
    if (STORE == Access::tma && seat_.thread == 0) tma_wait_until_read<STAGING_BUFFERS - 1>();
    seat_.sync_warpgroup();  // The buffer's previous chunk has left.
    for_each_output([&]<int INDEX>() { Output<INDEX>::stage(staging<INDEX>(), seat_, outputs[INDEX - FIRST_OUTPUT]); });
    if constexpr (STORE == Access::tma) fence_async_proxy();  // Orders this thread's stores before TMA's reads.
    seat_.sync_warpgroup();  // The whole chunk is staged.
    if constexpr (STORE == Access::threads) {
      for_each_output([&]<int INDEX>() { Output<INDEX>::send_by_threads(arguments_, staging<INDEX>(), seat_, region); });
    } else if (seat_.thread == 0) {
      for_each_output([&]<int INDEX>() { Output<INDEX>::send_by_tma(arguments_, staging<INDEX>(), region); });
      tma_commit_stores();
    }
    if (++buffer_ == STAGING_BUFFERS) buffer_ = 0;
  }

  const Arguments& arguments_;
  const Seat& seat_;
  Inputs<> inputs_;
  Region slice_;
  u32 buffer_ = 0;
};
