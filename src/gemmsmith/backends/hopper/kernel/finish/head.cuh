// Normalises and rotates one head, and stores it. A *team* of neighbouring lanes takes the head, and each lane two
// runs of 8 columns, chosen so that it holds both of every pair that it rotates.
#pragma once
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

// `arguments.py` mirrors it.
struct HeadArguments {
  const char *cos, *sin, *gain, *positions;
  i64 target_strides[3], cos_strides[3], sin_strides[3];  // Between sequences, tokens and heads.
  u32 tokens;                                             // Of a sequence.
  u32 length;                                             // Of a target that tokens go to by position, or else 0.
  u32 normalizes, rotates;                                // A segment may leave out a step of HEADS.
};

constexpr int RUN_COLUMNS = 8;

// Neighbouring elements of a line, as they lie in memory.
template <Type TYPE>
struct Run {
  static constexpr int BYTES = bytes_of(TYPE), VECTORS = RUN_COLUMNS * BYTES / sizeof(Words);
  Words vectors[VECTORS];

  DEVICE static Run load(bool wanted, const char* line, u32 column) {
    Run run;
#pragma unroll
    for (int part = 0; part < VECTORS; ++part)
      run.vectors[part] = load_global_words_if(wanted, line + column * BYTES + part * sizeof(Words));
    return run;
  }
  DEVICE static void store(char* line, u32 column, const float* values) {
#pragma unroll
    for (int part = 0; part < VECTORS; ++part) {
      Words words;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        if constexpr (BYTES == 2) words.bits[word] = encode_pair<TYPE>(values[2 * word], values[2 * word + 1]);
        else words.bits[word] = bits_of(values[4 * part + word]);
      store_global_words(line + column * BYTES + part * sizeof(Words), words);
    }
  }
  DEVICE float operator[](int element) const {
    return decode<TYPE>(vectors[element * BYTES / 16].bits[element * BYTES / 4 % 4] >> element * BYTES % 4 * 8);
  }
};

DEVICE constexpr int team_for(int lanes) { return lanes <= 1 ? 1 : 2 * team_for((lanes + 1) / 2); }

// One lane's part of one head. Its constructor starts the loads that the rest needs.
template <Type TYPE>
class HeadPart {
  static constexpr int WIDTH = HEADS.width, TABLE_RUNS = HEADS.half_tables ? 1 : 2;
  static constexpr int FIRST_SIGN = HEADS.signs[0], SECOND_SIGN = HEADS.signs[1];
  static constexpr bool INTERLEAVED = HEADS.interleaved;
  using Table = Run<HEADS.table_type>;
  using Gain = Run<HEADS.gain_type>;

 public:
  static constexpr int SIZE = HEADS.size, LANES = SIZE / (2 * RUN_COLUMNS), TEAM = team_for(LANES);

  HeadPart() = default;
  DEVICE HeadPart(const HeadArguments& arguments, bool exists, u32 row, u32 head, u32 lane)
      : present_(exists && lane < LANES), sequence_(row / arguments.tokens), token_(row % arguments.tokens),
        head_(head) {
    const bool rotates = present_ && is_rotated(arguments, lane);
#pragma unroll
    for (int run = 0; WIDTH > 0 && run < TABLE_RUNS; ++run) {
      const u32 place = TABLE_RUNS == 1 ? lane * RUN_COLUMNS : column(lane, run);
      cos_[run] = Table::load(rotates, arguments.cos + offset(arguments.cos_strides, token_) * Table::BYTES, place);
      sin_[run] = Table::load(rotates, arguments.sin + offset(arguments.sin_strides, token_) * Table::BYTES, place);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      position_[half] = load_global_if<4>(present_ && arguments.length, arguments.positions + 8ull * token_ + 4 * half);
  }

  DEVICE bool is_present() const { return present_; }

  // Where a lane's first or second run starts.
  DEVICE static u32 column(u32 lane, int run) {
    const bool is_split = !INTERLEAVED && 2 * RUN_COLUMNS * lane < WIDTH;
    return is_split ? RUN_COLUMNS * lane + run * (WIDTH / 2) : RUN_COLUMNS * (2 * lane + run);
  }

  // For whole warps. A part that is not present must be given zeros.
  DEVICE void finish(const HeadArguments& arguments, float epsilon, char* target, u32 lane,
                     const Run<TYPE> (&runs)[2]) const {
    float values[2 * RUN_COLUMNS];
#pragma unroll
    for (int place = 0; place < 2 * RUN_COLUMNS; ++place)
      values[place] = runs[place / RUN_COLUMNS][place % RUN_COLUMNS];
    if (HEADS.normalizes && arguments.normalizes) normalize(values, arguments, epsilon, lane);
    if (!present_) return;
    if (WIDTH > 0 && is_rotated(arguments, lane)) rotate(values);
    const u64 place = destination(arguments);
    const bool is_outside = arguments.length > 0 && place >= arguments.length;
    fail_if(is_outside);
    if (is_outside) return;
    char* line = target + offset(arguments.target_strides, place) * bytes_of(TYPE);
#pragma unroll
    for (int run = 0; run < 2; ++run) Run<TYPE>::store(line, column(lane, run), values + run * RUN_COLUMNS);
  }

 private:
  DEVICE static bool is_rotated(const HeadArguments& arguments, u32 lane) {
    return arguments.rotates && 2 * RUN_COLUMNS * lane < WIDTH;
  }
  DEVICE i64 offset(const i64 (&strides)[3], u32 token) const {
    return sequence_ * strides[0] + token * strides[1] + head_ * strides[2];
  }

  DEVICE u64 destination(const HeadArguments& arguments) const {
    if (arguments.length == 0) return token_;
    const i64 position = u64(position_[1]) << 32 | position_[0];
    return position < 0 ? position + arguments.length : position;
  }

  DEVICE void normalize(float (&values)[2 * RUN_COLUMNS], const HeadArguments& arguments, float epsilon,
                        u32 lane) const {
    Gain gains[2];
#pragma unroll
    for (int run = 0; HEADS.has_gain && run < 2; ++run)
      gains[run] = Gain::load(present_, arguments.gain, column(lane, run));
    float squares = 0.0f;
    for (const float value : values) squares = fmaf(value, value, squares);
#pragma unroll
    for (int bit = 1; bit < TEAM; bit *= 2) squares += from_lane_xor(squares, bit);
    const float factor = fast_rsqrt(fmaf(squares, 1.0f / SIZE, epsilon));
#pragma unroll
    for (int place = 0; place < 2 * RUN_COLUMNS; ++place) {
      values[place] *= factor;
      if constexpr (HEADS.has_gain) values[place] *= gains[place / RUN_COLUMNS][place % RUN_COLUMNS];
    }
  }

  DEVICE void rotate(float (&values)[2 * RUN_COLUMNS]) const {
#pragma unroll
    for (int pair = 0; pair < RUN_COLUMNS; ++pair) {
      const int first = INTERLEAVED ? 2 * pair : pair, second = first + (INTERLEAVED ? 1 : RUN_COLUMNS);
      const auto turned = [&](int own, int other, float sign) {
        const int place = TABLE_RUNS == 1 ? pair : own, run = place / RUN_COLUMNS, element = place % RUN_COLUMNS;
        return fmaf(values[own], cos_[run][element], sign * values[other] * sin_[run][element]);
      };
      const float results[] = {turned(first, second, FIRST_SIGN), turned(second, first, SECOND_SIGN)};
      values[first] = results[0], values[second] = results[1];
    }
  }

  bool present_;
  u32 sequence_, token_, head_, position_[2];
  Table cos_[TABLE_RUNS], sin_[TABLE_RUNS];
};
