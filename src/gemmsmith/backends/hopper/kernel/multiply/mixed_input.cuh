// Multiplies one stage of a quantised operand A, decoded in registers, by a 16-bit B.
// Any scales go into the decoded values: 8-bit ones where that is exact, as E4M3 always is, and any that run across K.
#pragma once
#include "multiply/fragments.cuh"
#include "multiply/multiply.cuh"
#include "multiply/promotion.cuh"
#include "multiply/turned_fragments.cuh"

template <int PRODUCT, int ROW_BLOCK>
class MixedInputRows {
  using A = Operand<A_OF<PRODUCT>>;
  using B = Operand<B_OF<PRODUCT>>;
  using Codes = Conditional<is_turned(OPERAND_A), TurnedFragments<A_OF<PRODUCT>>, Fragments<A_OF<PRODUCT>>>;
  using OfRows = Scales<A_OF<PRODUCT>>;
  // With no vote in a stage of several rounds, the assembler serialises the wgmmas if the notice comes after one run.
  static constexpr int NOTICE_RUN = !OfRows::IS_MX && TILE_K * WARP_M * PRODUCTS > SCALED_K * WGMMA_M ? RUN : 0;

 public:
  // For one round of K.
  DEVICE MixedInputRows(u32 stage, int round, const ThreadCoords& coords)
      : coords_(coords), stage_(stage), first_row_(A::first_own_row(coords) + ROW_BLOCK * WGMMA_M), round_(round) {}

  // Each warp looks at all 64 rows, so that the four take the same way.
  template <Scaling WAY>
  DEVICE u32 misfits_in_lane() const {
    if constexpr (OfRows::IS_MX) {
      float first, second;
      OfRows::read_pair(stage_, round_, coords_, ROW_BLOCK * WGMMA_M + 2 * coords_.lane(), first, second);
      return Codes::template misfits<WAY>(bits_of(first)) | Codes::template misfits<WAY>(bits_of(second));
    }
    return 0;
  }

  // May leave wgmmas in flight. It calls `earlier_done()` when those from before it have ended.
  template <Scaling WAY, class Notice>
  DEVICE void add_to(Accumulators& accum, Notice earlier_done) const {
    const typename OfRows::Round scales[] = {row_scales(0), row_scales(1)};
#pragma unroll
    for (int run = 0; run < SCALED_K; run += RUN) {  // Each is decoded while the one before multiplies.
      const int k = round_ * SCALED_K + run;
      Codes codes;
      codes.template decode_run<OfRows::IS_MX ? WAY : Scaling::none>(stage_, first_row_, k, coords_, scales);
      wgmma_fence();  // Orders the writes of the codes, and earlier accesses to the accumulators, before the wgmmas.
#pragma unroll
      for (int step = 0; step < RUN / WGMMA_K; ++step)
        wgmma_from_registers(registers_in(accum), codes.steps[step], columns(0, k + step * WGMMA_K), true);
      wgmma_commit();
      wgmma_wait<1>();  // The run before is done with its registers.
      if (run == NOTICE_RUN) earlier_done();
    }
  }

  DEVICE void add_whatever_the_scales(Accumulators& accum) const {
    if constexpr (OfRows::IS_MX)
      if (warp_votes(misfits_in_lane<Codes::WIDEST>()) != 0) return scale_accum(registers_in(accum));
    add_to<Codes::WIDEST>(accum, [] {});
    wgmma_wait<0>();
  }

 private:
  DEVICE static auto registers_in(Accumulators& accum) {
    return [&accum](int value) -> float& { return accum.of_wgmma(PRODUCT, ROW_BLOCK, value); };
  }
  DEVICE OfRows::Round row_scales(int lower) const {
    if constexpr (is_turned(OPERAND_A)) return {};
    else return OfRows::read_round(stage_, round_, coords_, ROW_BLOCK * WGMMA_M + Chunk::row(coords_, 2 * lower));
  }
  DEVICE u64 columns(int column, int k) const {
    return advance_descriptor(B::descriptor(stage_, coords_), B::distance(column, k));
  }

  // The slow way, which takes any scale and has no registers to spare: a block and 8 columns at a time.
  template <class Registers>
  DEVICE void scale_accum(Registers&& registers) const {
    const u32 words[] = {row_scales(0).of_block(0), row_scales(1).of_block(0)};
    Quad partial = {};
    const auto part = [&](int value) -> float& { return partial.values[value]; };
#pragma unroll 1
    for (int block = 0; block < SCALED_K / MX_BLOCK; ++block) {
      const int k = warp_uniform(round_ * SCALED_K + block * MX_BLOCK);
      Codes codes;
      codes.template decode_run<Scaling::none>(stage_, first_row_, k / RUN * RUN, coords_);
      const Words first = block % 2 ? codes.steps[2] : codes.steps[0];
      const Words second = block % 2 ? codes.steps[3] : codes.steps[1];
      const float factors[] = {decode<Type::e8m0>(words[0] >> 8 * block & 255),
                               decode<Type::e8m0>(words[1] >> 8 * block & 255)};
#pragma unroll
      for (int column = 0; column < WARP_N; column += 8) {
        wgmma_fence();  // Orders the writes of the codes, and the reads of the last part, before the wgmmas.
        narrow_wgmma_from_registers(part, first, columns(column, k), Promotion::never(stage_));
        narrow_wgmma_from_registers(part, second, columns(column, k + WGMMA_K), true);
        wgmma_commit();
        wgmma_wait<0>();
#pragma unroll
        for (int value = 0; value < 4; ++value) {
          pin_register(part(value));
          registers(column / 2 + value) = fmaf(part(value), factors[value / 2], registers(column / 2 + value));
        }
      }
    }
  }

  const ThreadCoords& coords_;
  u32 stage_, first_row_;
  int round_;
};

// With a PREFETCH_GAP, a stage's first run is decoded while the last run of the stage before multiplies.
class MixedInputMultiply : public Multiplier {
  static constexpr bool MX = Scales<OPERAND_A>::IS_MX;

 public:
  // The assembler would serialise a loop that both leaves wgmmas in flight and has the way for unusual scales.
  static constexpr bool MAY_DECLINE = MX && PREFETCH_GAP > 0;

  template <class Totals, class Release>
  DEVICE bool run(Totals& accum, u32 stage, const ThreadCoords& coords, bool, Release release) {
    // One vote for the whole stage keeps the usual way free of branches and waits.
    u32 misfits = 0;
    for_each_part(stage, coords, [&](const auto& rows, bool) {
      misfits |= rows.template misfits_in_lane<Scaling::at_once>();
    });
    if (MX && warp_votes(misfits) != 0) {
      if constexpr (MAY_DECLINE) return false;
      else run_whatever_the_scales(accum, stage, coords);
    } else {
      for_each_part(stage, coords, [&](const auto& rows, bool leads) {
        rows.template add_to<Scaling::at_once>(accum, [&] { if (PREFETCH_GAP > 0 && leads) release(); });
      });
      if constexpr (PREFETCH_GAP == 0) wgmma_wait<0>();
    }
    if constexpr (PREFETCH_GAP == 0) release();
    return true;
  }

  // It leaves nothing in flight.
  template <class Totals>
  DEVICE void run_whatever_the_scales(Totals& accum, u32 stage, const ThreadCoords& coords) {
    for_each_part(stage, coords, [&](const auto& rows, bool) { rows.add_whatever_the_scales(accum); });
  }

 private:
  // Calls `visit(rows, leads)`, where the first part leads.
  template <class Visit>
  DEVICE static void for_each_part(u32 stage, const ThreadCoords& coords, Visit&& visit) {
#pragma unroll
    for (int round = 0; round < TILE_K / SCALED_K; ++round)
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        visit(MixedInputRows<PRODUCT, ROW_BLOCK>(stage, round, coords), round + PRODUCT + ROW_BLOCK == 0);
      });
  }
};
