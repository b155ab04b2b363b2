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
  DEVICE bool lanes_rows_fit() const {
    if constexpr (!OfRows::BY_BLOCKS_OF_32) return true;
    else return Codes::fit(scales_of_row(seat_.lane())) & Codes::fit(scales_of_row(WARP + seat_.lane()));
  }

  // May leave wgmmas in flight.
  DEVICE void add_to(Accumulators& sums, Promotion& partial) const {
    const auto unscaled = [&](Codes& codes, int k) { codes.expand_unscaled(stage_, first_row_, k, seat_); };
    if constexpr (OfRows::BY_BLOCKS_OF_32) {
      const u32 own[] = {scales_of_row(Chunk::row(seat_, 0)), scales_of_row(Chunk::row(seat_, 2))};
      multiply(registers_in(sums), true, [&](Codes& codes, int k) {
        codes.template expand<true>(stage_, first_row_, k, seat_, [&](int lower, int block) {
          return byte_in_both_halves(own[lower], k % SCALED_K / MX_BLOCK + block);
        });
      });
    } else if constexpr (OfRows::EXIST) {
      multiply(partial, Promotion::never(stage_), unscaled);
      partial.finish<PRODUCT, ROW_BLOCK>(sums, stage_, word_, seat_);
    } else {
      multiply(registers_in(sums), true, unscaled);
    }
  }

  DEVICE void add_whatever_the_scales(Accumulators& sums, Promotion& partial) const {
    if constexpr (OfRows::BY_BLOCKS_OF_32)
      if (warp_votes(!lanes_rows_fit()) != 0) return scale_sums(registers_in(sums));
    add_to(sums, partial);
    wgmma_wait<0>();
  }

 private:
  DEVICE static auto registers_in(Accumulators& sums) {
    return [&sums](int value) -> float& { return sums.of_wgmma(PRODUCT, ROW_BLOCK, value); };
  }
  DEVICE u32 scales_of_row(u32 row) const { return OfRows::read(stage_, word_, seat_, ROW_BLOCK * WGMMA_M + row); }
  DEVICE u64 columns(int column, int k) const {
    return advance_descriptor(B::descriptor(stage_, seat_), B::distance(column, k));
  }

  // Each run is expanded while the one before multiplies.
  template <class Sum, class Expand>
  DEVICE void multiply(Sum&& sum, bool keep_sums, Expand&& expand) const {
#pragma unroll
    for (int run = 0; run < SCALED_K; run += RUN) {
      const int k = word_ * SCALED_K + run;
      Codes codes;
      expand(codes, k);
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
    const u32 own[] = {scales_of_row(Chunk::row(seat_, 0)), scales_of_row(Chunk::row(seat_, 2))};
#pragma unroll 1
    for (int block = 0; block < SCALED_K / MX_BLOCK; ++block) {
      const int k = warp_uniform(word_ * SCALED_K + block * MX_BLOCK);
      Codes codes;
      codes.expand_unscaled(stage_, first_row_, k / RUN * RUN, seat_);
      const Words first = block % 2 ? codes.steps[2] : codes.steps[0];
      const Words second = block % 2 ? codes.steps[3] : codes.steps[1];
      const float factors[] = {decode<Type::e8m0>(own[0] >> 8 * block & 255),
                               decode<Type::e8m0>(own[1] >> 8 * block & 255)};
#pragma unroll
      for (int column = 0; column < WARP_N; column += 8) {
        Quad partial = {};
        const auto part = [&](int value) -> float& { return partial.values[value]; };
        wgmma_fence();  // Orders the writes of the codes and the zeros before the wgmmas.
        narrow_wgmma_from_registers(part, first, columns(column, k), true);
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
    bool fit = true;
    for_each_part([&](const auto& rows) { fit &= rows.lanes_rows_fit(); });
    if (Scales<OPERAND_A>::BY_BLOCKS_OF_32 && warp_votes(!fit) != 0)
      return for_each_part([&](const auto& rows) { rows.add_whatever_the_scales(sums, partial); });
    for_each_part([&](const auto& rows) { rows.add_to(sums, partial); });
    wgmma_wait<0>();
  }
};
