// Reads an fp32 operand A into wgmma's registers, and says where wgmma finds the operand B beside it.
#pragma once
#include "operand.cuh"

constexpr int WGMMA_TF32_K = 8;

// A thread's part of 64 rows by an octet: a value of its upper row and its lower, and those FRAGMENT_GAP further on.
template <int INDEX>
DEVICE Quad load_fp32_fragment(u32 stage, int row_block, int k, const ThreadCoords& coords) {
  using A = Operand<INDEX>;
  const u32 lane = coords.lane(), first_row = coords.row_in_tile() + coords.warp() * 16, rows = row_block * WGMMA_M;
  u32 words[4];
  if constexpr (A::K_MAJOR) {
    load_matrices<false>(A::Tile::beyond(A::address(stage, first_row + lane % 16, lane / 16 * 4), rows, k), words);
  } else {
    const u32 corner = A::address(stage, first_row + lane / 4, lane % 4 * (FRAGMENT_GAP == 1 ? 2 : 1));
#pragma unroll
    for (int word = 0; word < 4; ++word)
      words[word] = load_shared<4>(A::Tile::beyond(corner, k + word / 2 * FRAGMENT_GAP, rows + word % 2 * 8));
  }
  Quad fragment;
#pragma unroll
  for (int value = 0; value < 4; ++value) fragment.values[value] = decode<Type::fp32>(words[value]);
  return fragment;
}

// For this warpgroup's rows of a K-major B, from `k` on. Each bf16 part goes on along K where the one before ends.
template <int INDEX>
DEVICE u64 fp32_descriptor(u32 stage, int k, const ThreadCoords& coords) {
  using Tile = Conditional<CONVERTS_B, ConvertedB, TileB>;
  const u32 start = Shared::operand(INDEX, 0) + Tile::unswizzled(coords.column_in_tile(), 0);
  const u64 first = advance_descriptor(wgmma_descriptor<Tile::SPAN, 16>(start), Shared::STAGE_BYTES, stage);
  return advance_descriptor(first, Tile::unswizzled(0, k));
}
