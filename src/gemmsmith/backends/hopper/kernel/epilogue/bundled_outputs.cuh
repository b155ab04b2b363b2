// Outputs whose elements need their neighbours. A bundle of their chunks waits in shared memory until it is whole.
#pragma once
#include "epilogue/head_output.cuh"
#include "epilogue/quantized_output.cuh"

// For a whole crew, each of whose warpgroups passes the chunks of its bundle in order.
DEVICE void store_bundled(const Arguments& arguments, const ThreadCoords& coords, const Region& slice, u32 chunk,
                          const Chunk (&outputs)[OUTPUTS]) {
  const u32 place = chunk % BUNDLE_CHUNKS;
  if (place == 0) coords.sync_crew();  // Orders the reads of the last bundles and maxima before these writes.
  for_each_index<FIRST_OUTPUT, TENSORS>([&]<int INDEX>() {
    if constexpr (is_bundled(INDEX))
      StagedChunk<INDEX>::write(Shared::bundle<INDEX>(coords.consumer) + place * ChunkTile<INDEX>::BYTES, coords,
                                outputs[INDEX - FIRST_OUTPUT]);
  });
  if (place < BUNDLE_CHUNKS - 1) return;
  coords.sync_crew();  // Orders the staging of every bundle of the crew before the reads.
  for_each_index<FIRST_OUTPUT, TENSORS>([&]<int INDEX>() {
    using Output = Conditional<is_quantized(INDEX), QuantizedOutput<INDEX>, HeadOutput<INDEX>>;
    if constexpr (is_bundled(INDEX)) Output(coords, slice.chunk(chunk - place)).send(arguments);
  });
}
