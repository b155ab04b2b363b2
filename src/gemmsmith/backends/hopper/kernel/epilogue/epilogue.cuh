// The epilogue part: runs the printed graph on a chunk of finished accumulators, and stores its outputs.
// Each consumer warpgroup has its own, and needs no warpgroup outside its crew.
#pragma once
#include "epilogue/bundled_outputs.cuh"
#include "epilogue/functions.cuh"
#include "epilogue/input_stream.cuh"
#include "epilogue/inputs.cuh"
#include "epilogue/outputs.cuh"
#include "exchange/gather.cuh"
#include "exchange/scatter.cuh"
#include "expression.cuh"
#include "maps.cuh"

class Epilogue {
  static constexpr bool STAGES_OUTPUTS = Shared::STAGING_BYTES > staging_bytes_before<FIRST_OUTPUT>();
  static constexpr bool STORES_BY_TMA = STAGES_OUTPUTS && STORE == Access::tma;
  // Narrow chunks are staged a run at a time, between one pair of barriers. Runs take turns in the buffers.
  static constexpr int RUNS = (STAGING_BUFFERS + (STAGING_BUFFERS < CHUNKS ? 0 : STAGING_RUN - 1)) / STAGING_RUN;

 public:
  DEVICE Epilogue(const Arguments& arguments, const ThreadCoords& coords)
      : arguments_(arguments), coords_(coords), maps_(arguments, 1 + coords.consumer) {}

  // For one warp, before the block's first barrier.
  DEVICE static void initialize(u32 consumers, u32 lane) { InputStream::initialize(consumers, lane); }

  DEVICE static void prefetch_maps(const Arguments& arguments) {
    for_each_index<FIRST_INPUT, TENSORS>([&]<int INDEX>() {
      if constexpr (Matrix<INDEX>::ACCESS == Access::tma) tma_prefetch_map(arguments.maps[INDEX]);
    });
  }

  // Before the main loop: starts the loads of the inputs. If this warpgroup stores at all, it will
  // store the chunks that it owns from `first` up to `end`, in that order.
  DEVICE void load_ahead(const Unit& unit, u32 first, u32 end) {
    if constexpr (SIDE_BY_SIDE) segment_ = warp_uniform(unit.segment);
    const Region output{unit.batch, 0, 0, int(unit.rows.end), int(unit.columns.end)};
    slice_ = output.shifted(coords_.first_row(unit), coords_.first_column(unit)).uniform();
    if constexpr (GATHERS && INPUTS > 0) await_inputs(arguments_, unit);
    if constexpr (SCATTERS) scatter_.move_to(arguments_, coords_, slice_);
    if (!maps_.serves(unit)) drain();  // The last group's stores are done with its maps.
    maps_.move_to(unit, coords_.thread);
    stream_.start(own(), maps_.current(), coords_, slice_, first, end);
    inputs_.for_each([&](auto& input, int) { input.load_ahead(own(), coords_, slice_); });
  }

  // After the main loop, before the first `store`.
  DEVICE void begin() {
    if constexpr (SCATTERS) scatter_.await_parts(arguments_, coords_);
    if constexpr (vector_bytes_before<FIRST_OUTPUT>() > 0) {
      coords_.sync_warpgroup();  // The previous tile's vectors have been read.
      inputs_.for_each([&](auto& input, int) { input.begin(coords_); });
      coords_.sync_warpgroup();  // Orders the new ones' stores before their reads.
    }
  }

  DEVICE void store(u32 chunk, const AccumChunk& accum) {
    const Region region = slice_.chunk(chunk);
    const u32 arrived = stream_.acquire(coords_);
    Chunk inputs[larger(INPUTS, 1)];
    inputs_.for_each(
        [&](auto& input, int number) { inputs[number] = input.read(own(), coords_, chunk, region, arrived); });
    if constexpr (SCATTERS) scatter_chunk(chunk, region, accum, inputs);
    else store_outputs(chunk, region, accum, inputs);
  }

  // After the last `store` of a unit, if there was any.
  DEVICE void end() { stream_.finish(coords_); }

  // After the last unit.
  DEVICE void finish() {
    if constexpr (SCATTERS) scatter_.signal(arguments_, coords_);
    drain();
  }

 private:
  DEVICE const Arguments& own() const { return arguments_.of_segment(segment_); }

  // Shared memory must outlive TMA's reads of it.
  DEVICE void drain() const {
    if (STORES_BY_TMA && coords_.thread == 0) tma_wait_until_read<0>();
  }

  // It is a template because only a scatter has `evaluate_part`.
  template <class Sums>
  DEVICE void scatter_chunk(u32 chunk, const Region& region, const Sums& accum, const Chunk* inputs) {
    AccumChunk part;
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value)
      part.values[value] = evaluate_part(accum, inputs, own().scalars, value);
    if (scatter_.sum_or_send(arguments_, coords_, region, part)) store_outputs(chunk, region, part, inputs);
    else free_buffers(chunk);
  }

  DEVICE void store_outputs(u32 chunk, const Region& region, const AccumChunk& accum, const Chunk* inputs) {
    Chunk outputs[OUTPUTS];
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value) evaluate(accum, inputs, own().scalars, outputs, value);

    for_each_index<FIRST_OUTPUT, TENSORS>([&]<int INDEX>() {
      const Chunk& output = outputs[INDEX - FIRST_OUTPUT];
      if constexpr (TRAITS[INDEX].partial == Partial::row_sum)
        RowSumOutput<INDEX>::store(own(), coords_, slice_, chunk, output, row_sum_);
      else if constexpr (TRAITS[INDEX].partial != Partial::none)
        Output<INDEX>::store_partial(own(), coords_, region, output);
      else if constexpr (Matrix<INDEX>::ACCESS == Access::direct)
        Output<INDEX>::store_directly(own(), coords_, region, output);
    });
    free_buffers(chunk);
    if constexpr (STAGES_OUTPUTS) store_staged(chunk, outputs);
    if constexpr (Shared::BUNDLE_BYTES > 0) store_bundled(own(), coords_, slice_, chunk, outputs);
  }

  DEVICE void free_buffers(u32 chunk) {
    if (Shared::STAGING_BYTES == 0 || chunk % STAGING_RUN > 0) return;
    if (STORES_BY_TMA && coords_.thread == 0) tma_wait_until_read<RUNS - 1>();
    coords_.sync_warpgroup();  // This chunk's inputs have been read, and the buffers' previous run has left.
    stream_.request(own(), maps_.current(), coords_, slice_);
  }

  // Calls `body.operator()<INDEX>(tile)` for the chunk at this place in the run.
  template <class Body>
  DEVICE void for_each_staged_output(u32 place, Body&& body) const {
    for_each_index<FIRST_OUTPUT, TENSORS>([&]<int INDEX>() {
      if constexpr (Matrix<INDEX>::STAGED)
        body.template operator()<INDEX>(Shared::staging<INDEX>(coords_.consumer, run_ * STAGING_RUN + place));
    });
  }

  DEVICE void store_staged(u32 chunk, const Chunk (&outputs)[OUTPUTS]) {
    const u32 last = chunk % STAGING_RUN;
    for_each_staged_output(
        last, [&]<int INDEX>(u32 tile) { StagedChunk<INDEX>::write(tile, coords_, outputs[INDEX - FIRST_OUTPUT]); });
    if (last + 1 < STAGING_RUN && chunk + 1 < CHUNKS) return;
    if constexpr (STORES_BY_TMA) fence_async_proxy();  // Orders this thread's stores before TMA's reads.
    coords_.sync_warpgroup();  // The whole run is staged.
    if (!STORES_BY_TMA || coords_.thread == 0) {
#pragma unroll
      for (u32 place = 0; place < STAGING_RUN; ++place)
        if (place <= last) send(place, slice_.chunk(chunk - last + place));
      if constexpr (STORES_BY_TMA) tma_commit_stores();
    }
    if (++run_ == RUNS) run_ = 0;
  }

  DEVICE void send(u32 place, const Region& region) const {
    for_each_staged_output(place, [&]<int INDEX>(u32 tile) {
      if constexpr (STORES_BY_TMA) Output<INDEX>::send_by_tma(own(), maps_.current()[INDEX], tile, region);
      else Output<INDEX>::send_by_threads(own(), tile, coords_, region);
    });
  }

  const Arguments& arguments_;
  const ThreadCoords& coords_;
  EpilogueMaps maps_;
  Inputs<> inputs_;
  InputStream stream_;
  Scatter scatter_;
  Region slice_;
  u32 run_ = 0, segment_ = 0;
  float row_sum_;  // Of the bundle so far.
};
