// Takes an operand's scales into a stage and out again. For each row and each round of SCALED_K, a stage has the words
// that hold them: one for an fp32 scale or four in E8M0, and more for smaller blocks.
// Scales past the end of K are zero, and those of rows past the last mean nothing.
#pragma once
#include "formats/four_bits.cuh"
#include "operand.cuh"
#include "ptx/barriers.cuh"

constexpr int MX_BLOCK = 32, RUN = 64;  // Codes are decoded a run of K at a time.

template <int INDEX, bool = stages_scales(INDEX)>
struct Scales {
  static constexpr bool EXIST = false, ARE_BYTES = false, IS_MX = false;
  static constexpr int SPACING = WARP_N;
  struct Round {
    DEVICE u32 of_block(int) const { return 0; }
  };

  DEVICE Scales(const Arguments&, const Unit&, BlockCoords) {}
  template <int THREADS>
  DEVICE bool load(u32, u32, u32) const { return false; }
  DEVICE static Round read_round(u32, int, const ThreadCoords&, u32) { return {}; }
};

template <int INDEX>
class Scales<INDEX, true> {
  using Loaded = Operand<INDEX>;
  using Source = Matrix<scales_of(INDEX)>;
  static constexpr int BYTES = Source::ELEMENT_BYTES, SCALE_WORDS = ceil_div(BYTES, 4);
  static constexpr int ROUND_WORDS = round_words(INDEX), WORDS = TILE_K / SCALED_K * ROUND_WORDS;

 public:
  static constexpr bool EXIST = true, ARE_BYTES = BYTES == 1, IS_MX = Source::TYPE == Type::e8m0;
  // A scale for a whole row has no stride along it, and so is read again for each round.
  static constexpr int BLOCK_ROWS = Source::SPAN, DEPTH = smaller(TRAITS[scales_of(INDEX)].block_depth, SCALED_K);
  // Runs of this many of a warpgroup's rows have one scale, and only the first of each has a word.
  static constexpr int SPACING = GROUPING == (Loaded::IS_A ? Grouping::rows : Grouping::columns)
                                     ? 1 : common_divisor(BLOCK_ROWS, Loaded::IS_A ? WARP_M : WARP_N);

  // One row's scales for a round.
  struct Round {
    u32 words[ROUND_WORDS];

    // The word that the decoding of 32 codes needs: of their 8-bit scales, or with their zero point.
    DEVICE u32 of_block(int block) const { return words[((block * MX_BLOCK / DEPTH + 1) * BYTES - 1) / 4]; }
    DEVICE float factor(int group) const { return scale_in<Source::TYPE>(words[group * SCALE_WORDS]); }
  };

  DEVICE Scales(const Arguments& arguments, const Unit& unit, BlockCoords block)
      : first_row_(Loaded::first_row(unit, block)), last_row_((Loaded::IS_A ? unit.rows : unit.columns).end - 1),
        count_(ceil_div(unit.depth.end, DEPTH) * SCALE_WORDS) {
    const Source source(arguments, unit.batch);
    corner_ = source.at(0, 0), row_bytes_ = source.line_bytes(), word_bytes_ = 4 * SCALE_WORDS * source.step();
    in_fours_ = row_bytes_ == 4 && (u64(corner_) | word_bytes_ | 4 * first_row_) % 16 == 0;
  }

  // For whole warps. Says whether this thread has made an `async_copy`.
  template <int THREADS>
  DEVICE bool load(u32 step, u32 stage, u32 thread) const {
    const bool is_whole = first_row_ + Loaded::ROWS - 1 <= last_row_ && (step + 1) * WORDS <= count_;
    if (!(WORD_FOR_EACH_ROW && in_fours_ && is_whole)) return load_by_threads<THREADS>(step, stage, thread);
    if (thread < WARP && elect_one()) load_by_tma(step, stage);
    return false;
  }

  // Rows count from the warpgroup's first.
  DEVICE static u32 read(u32 stage, int word, const ThreadCoords& coords, u32 row) {
    return load_shared<4>(address(stage, word, Loaded::first_own_row(coords) + row / SPACING * SPACING));
  }
  DEVICE static Round read_round(u32 stage, int round, const ThreadCoords& coords, u32 row) {
    Round scales;
#pragma unroll
    for (int word = 0; word < ROUND_WORDS; ++word)
      scales.words[word] = read(stage, round * ROUND_WORDS + word, coords, row);
    return scales;
  }
  DEVICE static void read_pair(u32 stage, int word, const ThreadCoords& coords, u32 row, float& first, float& second) {
    load_shared_pair(address(stage, word, Loaded::first_own_row(coords) + row), first, second);
  }

 private:
  static constexpr int PER_WORD = ARE_BYTES ? 4 : 1;  // Of what `count_` counts.
  static constexpr bool WORD_FOR_EACH_ROW = BLOCK_ROWS == 1 && BYTES == 4;
  static constexpr bool FOURS_PAY = WORD_FOR_EACH_ROW && Loaded::ROWS * WORDS > 2 * WARP;

  // The stage stays open meanwhile, because this warp has yet to arrive.
  DEVICE void load_by_tma(u32 step, u32 stage) const {
    barrier_expect(Shared::full(stage), 4 * WORDS * Loaded::ROWS);
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      tma_load_bytes(address(stage, word, 0), corner_ + (step * WORDS + word) * word_bytes_ + 4ull * first_row_,
                     4 * Loaded::ROWS, Shared::full(stage));
  }

  // A thread keeps to one word of each row. Words of bytes are neighbours, so neighbouring threads take them.
  template <int THREADS>
  DEVICE bool load_by_threads(u32 step, u32 stage, u32 thread) const {
    const u32 word = thread % WORDS, number = step * WORDS + word;
    const u32 bytes = smaller(PER_WORD, excess(count_, number * PER_WORD)) * (4 / PER_WORD);
    const char* column = corner_ + (bytes ? number / SCALE_WORDS * word_bytes_ + number % SCALE_WORDS * 4 : 0);
    if (FOURS_PAY && in_fours_)
      return for_each_own_row<THREADS, 4>(thread, [&](u32 row) {
        const u32 present = smaller(4, excess(last_row_ + 1, first_row_ + row));
        async_copy<16>(address(stage, word, row), column + 4ull * (present ? first_row_ + row : 0), present * bytes);
      });
    return for_each_own_row<THREADS, SPACING>(thread, [&](u32 row) {
      const char* source = column + smaller(first_row_ + row, last_row_) / BLOCK_ROWS * row_bytes_;
      async_copy<4, ARE_BYTES>(address(stage, word, row), source, bytes);  // Later steps want the rest.
    });
  }

  // Says whether the thread has any.
  template <int THREADS, int APART, class Visit>
  DEVICE static bool for_each_own_row(u32 thread, Visit&& visit) {
    constexpr u32 ROWS_AT_ONCE = THREADS / WORDS * APART;
#pragma unroll
    for (u32 first = 0; first < Loaded::ROWS; first += ROWS_AT_ONCE)
      if (const u32 row = first + thread / WORDS * APART; Loaded::ROWS % ROWS_AT_ONCE == 0 || row < Loaded::ROWS)
        visit(row);
    return thread / WORDS * APART < Loaded::ROWS;
  }

  DEVICE static u32 address(u32 stage, int word, u32 row) {
    return Shared::scales<INDEX>(stage) + 4 * (word * Loaded::ROWS + row);
  }

  const char* corner_;
  i64 row_bytes_, word_bytes_;
  u32 first_row_, last_row_, count_;
  bool in_fours_;  // Whether rows are neighbours, in aligned fours. Copies cost by their number, not their size.
};
