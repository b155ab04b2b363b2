// Multiplies one stage of FP8 operands. The tensor cores keep too few bits of such sums, so
// they are promoted to fp32 after every SCALED_K of K, whether there are scales or not.
#pragma once
#include "multiply/promotion.cuh"

struct Fp8Multiply {
  static constexpr bool OVERWRITES = false;
  static constexpr int WGMMA_FP8_K = 32;
  Promotion partial;

  // Two warpgroups that issue together finish together, and leave the tensor cores idle while both promote.
  // Taking turns gains 3 to 7% with scales, and nothing without. Among groups, one may have nothing to multiply.
  static constexpr bool TAKES_TURNS = (HAS_SCALES[0] || HAS_SCALES[1]) && !GROUPED && TEAM_WARPGROUPS == 2 &&
                                      CONSUMERS == 2 && PIPELINE == Pipeline::cooperative;
  static constexpr u32 FIRST_TURN = 2 + CONSUMERS;  // Among the named barriers.

  // Turns run on from tile to tile, so that no warpgroup can arrive twice before the other has waited.
  DEVICE static void give_first_turn(const Seat& seat) {
    if (TAKES_TURNS && seat.member == 1) arrive_at(FIRST_TURN, CONSUMER_THREADS);
  }
  DEVICE static void take_last_turn(const Seat& seat) {
    if (TAKES_TURNS && seat.member == 0) sync_threads(FIRST_TURN, CONSUMER_THREADS);
  }

  template <class Totals>
  DEVICE void run(Totals& sums, u32 stage, const Seat& seat, bool) {
#pragma unroll
    for (int word = 0; word < TILE_K / SCALED_K; ++word) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        using B = Operand<B_OF<PRODUCT>>;
        if constexpr (TAKES_TURNS) sync_threads(FIRST_TURN + seat.member, CONSUMER_THREADS);
        wgmma_fence();  // Orders the last promotion's reads before these writes.
#pragma unroll
        for (int k = word * SCALED_K; k < (word + 1) * SCALED_K; k += WGMMA_FP8_K)
          wgmma_fp8(partial, advance_descriptor(A::descriptor(stage, seat), A::distance(ROW_BLOCK * WGMMA_M, k)),
                    advance_descriptor(B::descriptor(stage, seat), B::distance(0, k)),
                    k % SCALED_K > 0 || Promotion::never(stage));
        wgmma_commit();
        if constexpr (TAKES_TURNS) arrive_at(FIRST_TURN + 1 - seat.member, CONSUMER_THREADS);
        partial.finish<PRODUCT, ROW_BLOCK>(sums, stage, word, seat);
      });
    }
  }
};
