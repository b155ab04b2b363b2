// Rewrites an fp32 operand B where it has landed, into what wgmma can read: K-major bf16 parts, or K-major TF32.
// A warpgroup first takes the whole tile into its registers, as octets.
#pragma once
#include "formats/fp32_parts.cuh"
#include "operand.cuh"

template <int INDEX>
class Converter {
  using Loaded = Operand<INDEX>;
  static constexpr int OCTETS = TILE_N * TILE_K / Octet::LENGTH, TURNS = ceil_div(OCTETS, WARPGROUP);

 public:
  DEVICE static void convert(u32 stage, u32 thread) {
    Octet octets[TURNS];
    for_each_octet(thread, [&](int turn, u32 row, u32 k) {
      octets[turn] = Loaded::load_octet(Loaded::address(stage, row, k));
    });
    sync_threads(PRODUCER_BARRIER, WARPGROUP);  // Orders every read of the tile before any write.
    for_each_octet(thread, [&](int turn, u32 row, u32 k) {
      const u32 address = Shared::operand(INDEX, stage) + ConvertedB::offset(row, k);
      if constexpr (MAIN_LOOP == MainLoopKind::split) store_parts(address, octets[turn]);
      else store_tf32(address, octets[turn]);
    });
  }

 private:
  template <class Visit>
  DEVICE static void for_each_octet(u32 thread, Visit&& visit) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      if (const u32 octet = turn * WARPGROUP + thread % WARPGROUP; octet < OCTETS)
        visit(turn, octet % TILE_N, octet / TILE_N * Octet::LENGTH);
  }

  DEVICE static void store_parts(u32 address, Octet& octet) {
    SplitWords split;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int first = FRAGMENT_GAP == 1 ? 2 * word : word;
      split.set_pair(word, octet[first], octet[first + FRAGMENT_GAP]);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      store_shared_words(ConvertedB::beyond(address, 0, part * TILE_K), split.parts[part]);
  }

  DEVICE static void store_tf32(u32 address, Octet& octet) {
#pragma unroll
    for (int k = 0; k < Octet::LENGTH; k += 4) {
      Words words;
#pragma unroll
      for (int word = 0; word < 4; ++word) words.bits[word] = Loaded::tf32_of(octet[k + word]);
      store_shared_words(ConvertedB::beyond(address, 0, k), words);
    }
  }
};
