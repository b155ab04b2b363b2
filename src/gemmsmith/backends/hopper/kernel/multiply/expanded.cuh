// Multiplies one stage of a quantised operand A, expanded in registers, by a 16-bit B.
// An E8M0 scale goes into the expanded codes where that is exact. Any other goes onto the sums, in fp32.
#pragma once
#include "multiply/fragments.cuh"
#include "multiply/promotion.cuh"

template <int PRODUCT, int ROW_BLOCK>
class ExpandedRows {
  using A = Operand<A_OF<PRODUCT>>;
  using B = Operand<B_OF<PRODUCT>>;
  using Codes = Fragments<A_OF<PRODUCT>>;
  using OfRows = Scales<A_OF<PRODUCT>>;

 public:
  // For one word's worth of K.
  DEVICE ExpandedRows(u32 stage, int word, const Seat& seat)
      : seat_(seat), stage_(stage), first_row_(A::first_own_row(seat) + ROW_BLOCK * WGMMA_M), word_(word) {}

  // Each warp looks at all 64 rows, so that the four take the same way.
  template <Scaling WAY>
  DEVICE u32 misfits_in_lane() const {
    if constexpr (OfRows::BY_BLOCKS_OF_32) {
      float first, second;
      OfRows::read_pair(stage_, word_, seat_, ROW_BLOCK * WGMMA_M + 2 * seat_.lane(), first, second);
      return Codes::template misfits<WAY>(bits_of(first)) | Codes::template misfits<WAY>(bits_of(second));
    }
    return 0;
  }

  // May leave wgmmas in flight.
  template <Scaling WAY>
  DEVICE void add_to(Accumulators& sums, Promotion& partial) const {
    if constexpr (OfRows::BY_BLOCKS_OF_32) {
      multiply<WAY>(registers_in(sums), true, {own_scales(0), own_scales(1)});
    } else if constexpr (OfRows::EXIST) {
      multiply<Scaling::none>(partial, Promotion::never(stage_));
      partial.finish<PRODUCT, ROW_BLOCK>(sums, stage_, word_, seat_);
    } else {
      multiply<Scaling::none>(registers_in(sums), true);
    }
  }

  DEVICE void add_whatever_the_scales(Accumulators& sums, Promotion& partial) const {
    if constexpr (OfRows::BY_BLOCKS_OF_32)
      if (warp_votes(misfits_in_lane<Codes::WIDEST>()) != 0) return scale_sums(registers_in(sums));
    add_to<Codes::WIDEST>(sums, partial);
    wgmma_wait<0>();
  }

 private:
  DEVICE static auto registers_in(Accumulators& sums) {
    return [&sums](int value) -> float& { return sums.of_wgmma(PRODUCT, ROW_BLOCK, value); };
  }
  DEVICE u32 own_scales(int lower) const {
    return OfRows::read(stage_, word_, seat_, ROW_BLOCK * WGMMA_M + Chunk::row(seat_, 2 * lower));
  }
  DEVICE u64 columns(int column, int k) const {
    return advance_descriptor(B::descriptor(stage_, seat_), B::distance(column, k));
  }

  // Each run is expanded while the one before multiplies.
  template <Scaling WAY, class Sum>
  DEVICE void multiply(Sum&& sum, bool keep_sums, const u32 (&scales)[2] = {}) const {
#pragma unroll
    for (int run = 0; run < SCALED_K; run += RUN) {
      const int k = word_ * SCALED_K + run;
      Codes codes;
      codes.template expand<WAY>(stage_, first_row_, k, seat_, scales);
      wgmma_fence();  // Orders the writes of the codes, and earlier accesses to the sums, before the wgmmas.
#pragma unroll
      for (int step = 0; step < RUN / WGMMA_K; ++step)
        wgmma_from_registers(sum, codes.steps[step], columns(0, k + step * WGMMA_K), keep_sums || run + step > 0);
      wgmma_commit();
      wgmma_wait<1>();  // The run before is done with its registers.
    }
  }

  // The slow way, which takes any scale and has no registers to spare: a block and 8 columns at a time.
  template <class Sum>
  DEVICE void scale_sums(Sum&& sum) const {
    const u32 own[] = {own_scales(0), own_scales(1)};
    Quad partial = {};
    const auto part = [&](int value) -> float& { return partial.values[value]; };
#pragma unroll 1
    for (int block = 0; block < SCALED_K / MX_BLOCK; ++block) {
      const int k = warp_uniform(word_ * SCALED_K + block * MX_BLOCK);
      Codes codes;
      codes.template expand<Scaling::none>(stage_, first_row_, k / RUN * RUN, seat_);
      const Words first = block % 2 ? codes.steps[2] : codes.steps[0];
      const Words second = block % 2 ? codes.steps[3] : codes.steps[1];
      const float factors[] = {decode<Type::e8m0>(own[0] >> 8 * block & 255),
                               decode<Type::e8m0>(own[1] >> 8 * block & 255)};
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
          sum(column / 2 + value) = fmaf(part(value), factors[value / 2], sum(column / 2 + value));
        }
      }
    }
  }

  const Seat& seat_;
  u32 stage_, first_row_;
  int word_;
};

struct ExpandedMultiply {
  static constexpr bool OVERWRITES = false;
  Promotion partial;

  template <class Totals>
  DEVICE void run(Totals& sums, u32 stage, const Seat& seat, bool) {
    const auto for_each_part = [&](auto&& visit) {
#pragma unroll
      for (int word = 0; word < TILE_K / SCALED_K; ++word)
        for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
          visit(ExpandedRows<PRODUCT, ROW_BLOCK>(stage, word, seat));
        });
    };
    // One vote for the whole stage keeps the usual way free of branches and waits.
    u32 misfits = 0;
    for_each_part([&](const auto& rows) { misfits |= rows.template misfits_in_lane<Scaling::at_once>(); });
    if (Scales<OPERAND_A>::BY_BLOCKS_OF_32 && warp_votes(misfits) != 0)
      return for_each_part([&](const auto& rows) { rows.add_whatever_the_scales(sums, partial); });
    for_each_part([&](const auto& rows) { rows.template add_to<Scaling::at_once>(sums, partial); });
    wgmma_wait<0>();
  }
};
