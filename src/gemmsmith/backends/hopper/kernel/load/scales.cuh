// Takes an operand's scales into a stage and out again. For each row and each round of SCALED_K, a stage has the words
// that hold them: one for an fp32 scale or four in E8M0, and more for smaller blocks.
// Scales past the end of K are zero, and those of rows past the last mean nothing.
//
// For a turned operand the two change places: a "row" here is one of K, and the words cover the tile's rows.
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
  DEVICE void enter_segment(const Arguments&) {}
  template <int THREADS>
  DEVICE bool load(u32, u32, u32) const { return false; }
  DEVICE static Round read_round(u32, int, const ThreadCoords&, u32) { return {}; }
};

template <int INDEX>
class Scales<INDEX, true> {
  using Loaded = Operand<INDEX>;
  using Source = Matrix<scales_of(INDEX)>;
  static constexpr int BYTES = Source::ELEMENT_BYTES, SCALE_WORDS = ceil_div(BYTES, 4);
  static constexpr bool TURNED = is_turned(INDEX);
  static constexpr int ROWS = TURNED ? TILE_K : Loaded::ROWS, LENGTH = TURNED ? Loaded::ROWS : TILE_K;
  static constexpr int ROUND_WORDS = round_words(INDEX), WORDS = LENGTH / SCALED_K * ROUND_WORDS;
  static constexpr int BLOCK[] = {Source::SPAN, TRAITS[scales_of(INDEX)].block_depth};

 public:
  static constexpr bool EXIST = true, ARE_BYTES = BYTES == 1, IS_MX = Source::TYPE == Type::e8m0 && !TURNED;
  // A scale for a whole row has no stride along it, and so is read again for each round.
  static constexpr int BLOCK_ROWS = BLOCK[TURNED], DEPTH = smaller(BLOCK[!TURNED], SCALED_K);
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
      : first_(Loaded::first_row(unit, block)) {
    point_at(Source(arguments, unit.batch), (Loaded::IS_A ? unit.rows : unit.columns).end, unit.depth.size());
    // Such a group starts with a round.
    if constexpr (GROUPING == Grouping::depth) corner_ += unit.depth.begin / SCALED_K * ROUND_WORDS * word_bytes_;
  }

  DEVICE void enter_segment(const Arguments& own) {
    point_at(Source(own, 0), Loaded::IS_A ? own.grid.m : own.grid.n, own.grid.k);
  }

  // For whole warps. Says whether this thread has made an `async_copy`.
  template <int THREADS>
  DEVICE bool load(u32 step, u32 stage, u32 thread) const {
    const bool is_whole = first_row(step) + ROWS - 1 <= last_row_ && first_word(step) + WORDS <= count_;
    if (!(WORD_FOR_EACH_ROW && in_fours_ && is_whole)) return load_by_threads<THREADS>(step, stage, thread);
    if (thread < WARP && elect_one()) load_by_tma(step, stage);
    return false;
  }

  // For a turned operand: the scales of one of the tile's rows, at `k` and the next.
  struct Across {
    float factors[2];
    u32 zeros[2];  // The words that have any zero points.
    u32 bytes;     // Both scales, if they have 8 bits.
  };
  DEVICE static Across read_across(u32 stage, u32 row, u32 k) {
    const u32 byte = row / DEPTH * BYTES;
    float words[SCALE_WORDS][2];
#pragma unroll
    for (int word = 0; word < SCALE_WORDS; ++word)
      load_shared_pair(address(stage, byte / 4 + word, k), words[word][0], words[word][1]);
    Across scales;
    scales.bytes = bytes_at(bits_of(words[0][0]), bits_of(words[0][1]), byte % 4);
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      scales.factors[next] =
          scale_in<Source::TYPE>(ARE_BYTES ? scales.bytes >> 8 * next & 255 : bits_of(words[0][next]));
      scales.zeros[next] = bits_of(words[SCALE_WORDS - 1][next]);
    }
    return scales;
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
  static constexpr bool FOURS_PAY = WORD_FOR_EACH_ROW && ROWS * WORDS > 2 * WARP;

  DEVICE void point_at(const Source& source, u32 rows, u32 depth) {
    const u32 ends[] = {rows, depth};
    const i64 strides[] = {source.line_bytes(), BYTES * source.step()};
    last_row_ = ends[TURNED] - 1, count_ = ceil_div(ends[!TURNED], DEPTH) * SCALE_WORDS;
    corner_ = source.at(0, 0), row_bytes_ = strides[TURNED], word_bytes_ = PER_WORD * strides[!TURNED];
    in_fours_ = row_bytes_ == 4 && (u64(corner_) | word_bytes_ | 4 * first_row(0)) % 16 == 0;
  }

  DEVICE u32 first_row(u32 step) const { return TURNED ? step * TILE_K : first_; }
  DEVICE u32 first_word(u32 step) const { return TURNED ? first_ / SCALED_K * ROUND_WORDS : step * WORDS; }

  // The stage stays open meanwhile, because this warp has yet to arrive.
  DEVICE void load_by_tma(u32 step, u32 stage) const {
    barrier_expect(Shared::full(stage), 4 * WORDS * ROWS);
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      tma_load_bytes(address(stage, word, 0),
                     corner_ + (first_word(step) + word) * word_bytes_ + 4ull * first_row(step),
                     4 * ROWS, Shared::full(stage));
  }

  // A thread keeps to one word of each row. Words of bytes are neighbours, so neighbouring threads take them.
  template <int THREADS>
  DEVICE bool load_by_threads(u32 step, u32 stage, u32 thread) const {
    const u32 word = thread % WORDS, number = first_word(step) + word;
    const u32 bytes = smaller(PER_WORD, excess(count_, number * PER_WORD)) * (4 / PER_WORD);
    const char* column = corner_ + (bytes ? number / SCALE_WORDS * word_bytes_ + number % SCALE_WORDS * 4 : 0);
    // To compute-sanitizer, a copy of part of a four at the end of memory overruns it.
    const bool splits_a_four = last_row_ % 4 != 3 && first_row(step) + ROWS - 1 > last_row_;
    if (FOURS_PAY && in_fours_ && !splits_a_four)
      return for_each_own_row<THREADS, 4>(thread, [&](u32 row) {
        const bool is_present = first_row(step) + row <= last_row_;
        async_copy<16>(address(stage, word, row), column + 4ull * (is_present ? first_row(step) + row : 0),
                       is_present * 4 * bytes);
      });
    return for_each_own_row<THREADS, SPACING>(thread, [&](u32 row) {
      const char* source = column + smaller(first_row(step) + row, last_row_) / BLOCK_ROWS * row_bytes_;
      async_copy<4, ARE_BYTES>(address(stage, word, row), source, bytes);  // Later steps want the rest.
    });
  }

  // Says whether the thread has any.
  template <int THREADS, int APART, class Visit>
  DEVICE static bool for_each_own_row(u32 thread, Visit&& visit) {
    constexpr u32 ROWS_AT_ONCE = THREADS / WORDS * APART;
#pragma unroll
    for (u32 first = 0; first < ROWS; first += ROWS_AT_ONCE)
      if (const u32 row = first + thread / WORDS * APART; ROWS % ROWS_AT_ONCE == 0 || row < ROWS)
        visit(row);
    return thread / WORDS * APART < ROWS;
  }

  DEVICE static u32 address(u32 stage, int word, u32 row) {
    return Shared::scales<INDEX>(stage) + 4 * (word * ROWS + row);
  }

  const char* corner_;
  i64 row_bytes_, word_bytes_;
  u32 first_, last_row_, count_;
  bool in_fours_;  // Whether rows are neighbours, in aligned fours. Copies cost by their number, not their size.
};
