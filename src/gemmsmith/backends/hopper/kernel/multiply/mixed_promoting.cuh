// Multiplies one stage of a quantised operand A, decoded in registers, where its scales go onto the sums in fp32:
// those that 16 bits cannot hold with the codes, and any beside an FP8 operand B.
//
// A group of K that has one scale is promoted only when the next codes are decoded, so that decoding hides its wgmmas.
// With a PREFETCH_GAP that holds across stages too.
#pragma once
#include "multiply/fp8_fragments.cuh"
#include "multiply/fragments.cuh"
#include "multiply/multiply.cuh"
#include "multiply/promotion.cuh"

template <int OF_ROWS>
class MixedPromotingMultiply : public Multiplier {
  static constexpr bool MX = Scales<OF_ROWS>::IS_MX;
  // A part is one wgmma's rows over a round, which is SCALED_K of K.
  static constexpr int WGMMAS = PRODUCTS * WARP_M / WGMMA_M, PARTS = TILE_K / SCALED_K * WGMMAS;
  template <int INDEX> using CodesOf = Conditional<B_IS_FP8, Fp8Fragments<INDEX>, Fragments<INDEX>>;

 public:
  static constexpr bool MAY_DECLINE = MX && PREFETCH_GAP > 0;

  template <class Totals, class Release>
  DEVICE bool run(Totals& accum, u32 stage, const ThreadCoords& coords, bool is_first, Release release) {
    if (PREFETCH_GAP > 0 && is_first) partial_.start(stage);
    if (MX && warp_votes(misfits_in_lane(stage, coords)) != 0) {
      if constexpr (MAY_DECLINE) return false;
      else run_whatever_the_scales(accum, stage, coords);
    } else {
      multiply<MX ? SCALED_K : Scales<OF_ROWS>::DEPTH>(accum, stage, coords, [&] {
        if constexpr (PREFETCH_GAP > 0) {
          promote<PARTS - 1>(accum, coords);
          pin(accum);  // FMAs that sank below the next wgmma would need a copy of its sums, made while it is in flight.
          release();
        }
      });
      if constexpr (PREFETCH_GAP == 0) promote<PARTS - 1>(accum, coords);
    }
    if constexpr (PREFETCH_GAP == 0) release();
    return true;
  }

  // It leaves nothing in flight.
  DEVICE void run_whatever_the_scales(Accumulators& accum, u32 stage, const ThreadCoords& coords) {
    if constexpr (MX) multiply<MX_BLOCK>(accum, stage, coords, [] {}), promote<PARTS - 1>(accum, coords);
  }

  DEVICE void finish(Accumulators& accum, const ThreadCoords& coords) {
    if constexpr (PREFETCH_GAP > 0) promote<PARTS - 1>(accum, coords);
  }

 private:
  // Each warp looks at all 64 rows, so that the four take the same way.
  DEVICE static bool misfits_in_lane(u32 stage, const ThreadCoords& coords) {
    bool misfits = false;
    for_each_index<0, MX ? PARTS : 0>([&]<int PART>() {
      constexpr int INDEX = A_OF<PART % PRODUCTS>;
      float first, second;
      const u32 row = PART % WGMMAS / PRODUCTS * WGMMA_M + 2 * coords.lane();
      Scales<INDEX>::read_pair(stage, PART / WGMMAS, coords, row, first, second);
      misfits |= Fp8Fragments<INDEX>::misfits(bits_of(first)) | Fp8Fragments<INDEX>::misfits(bits_of(second));
    });
    return misfits;
  }

  template <int PART>
  DEVICE void promote(Accumulators& accum, const ThreadCoords& coords) {
    partial_.template promote<PART % PRODUCTS, PART % WGMMAS / PRODUCTS>(accum, PART / WGMMAS, coords);
  }

  // Leaves the last group in flight. It calls `make_room()` before its first wgmma.
  template <int DEPTH, class MakeRoom>
  DEVICE void multiply(Accumulators& accum, u32 stage, const ThreadCoords& coords, MakeRoom make_room) {
    for_each_index<0, PARTS>([&]<int PART>() {
      multiply_part<DEPTH, PART>(accum, stage, coords, [&] {
        if constexpr (PART > 0) promote<PART - 1>(accum, coords);
        else make_room();
      });
    });
  }

  template <int DEPTH, int PART, class MakeRoom>
  DEVICE void multiply_part(Accumulators& accum, u32 stage, const ThreadCoords& coords, MakeRoom make_room) {
    constexpr int PRODUCT = PART % PRODUCTS, FIRST_ROW = PART % WGMMAS / PRODUCTS * WGMMA_M, ROUND = PART / WGMMAS;
    using B = Operand<B_OF<PRODUCT>>;
    using OfRows = Scales<A_OF<PRODUCT>>;
    using Codes = CodesOf<A_OF<PRODUCT>>;
    const typename OfRows::Round scales[] = {
        OfRows::read_round(stage, ROUND, coords, FIRST_ROW + Chunk::row(coords, 0)),
        OfRows::read_round(stage, ROUND, coords, FIRST_ROW + Chunk::row(coords, 2))};
    const u32 first_row = Operand<A_OF<PRODUCT>>::first_own_row(coords) + FIRST_ROW;
#pragma unroll
    for (int run = 0; run < SCALED_K; run += RUN) {
      Codes codes;
      codes.template decode_groups<DEPTH>(stage, first_row, ROUND * SCALED_K + run, coords, scales);
      if (run == 0 && Promotion::never(stage))  // A use of the codes, or the assembler would decode after the wait.
        for (const Words& words : codes.steps) store_shared_words(shared_base(), words);
#pragma unroll
      for (int k = run; k < run + RUN; k += Codes::STEP) {
        const bool starts = k % DEPTH == 0, ends = (k + Codes::STEP) % DEPTH == 0;
        if (k == 0) make_room();
        else if (starts) promote<PART>(accum, coords);
        if (starts || k == run) wgmma_fence();  // Orders the codes' writes and a promotion's reads before the wgmmas.
        const u64 columns = advance_descriptor(B::descriptor(stage, coords), B::distance(0, ROUND * SCALED_K + k));
        wgmma_from_registers(partial_, codes.steps[(k - run) / Codes::STEP], columns,
                             !starts || Promotion::never(stage));
        if (ends || k + Codes::STEP == run + RUN) wgmma_commit();
        if (ends)
          partial_.template read_scales<PRODUCT>(stage, ROUND, coords, [&](int lower) {
            return Codes::template factor<DEPTH>(scales[lower], k / DEPTH);
          });
      }
      wgmma_wait<1>();  // The run before is done with its registers.
    }
  }

  Promotion partial_;
};
