// The epilogue's input tensors. `load_ahead` runs before the main loop, `begin` after it, and
// `read` for each chunk.
#pragma once
#include "epilogue/region.cuh"
#include "epilogue/staging.cuh"
#include "finish/rows.cuh"
#include "ptx/numbers.cuh"
#include "shared_memory.cuh"

// One value for each row or column, such as a bias. It waits out the main loop in a register or
// two, and is then shared by the warpgroup as fp32.
template <int INDEX>
class VectorInput {
  using Source = Matrix<INDEX>;

 protected:
  static constexpr bool PER_ROW = Source::ACCESS == Access::per_row;
  static constexpr int LENGTH = PER_ROW ? WARP_M : WARP_N, HELD = ceil_div(LENGTH, WARPGROUP);

 public:
  DEVICE void load_ahead(const Arguments& arguments, const ThreadCoords& coords, const Region& slice) {
    const Source source(arguments, slice.batch);
    const bool exists = !TRAITS[INDEX].per_group || slice.batch < arguments.grid.group_count;
#pragma unroll
    for (int turn = 0; turn < HELD; ++turn) {
      const int index = turn * WARPGROUP + coords.thread, down = PER_ROW ? index : 0, right = PER_ROW ? 0 : index;
      held_[turn] = load_global_if<Source::ELEMENT_BYTES>(exists && index < LENGTH && slice.contains(down, right),
                                                          source.at(slice.row + down, slice.column + right));
    }
  }

  DEVICE void begin(const ThreadCoords& coords) const {
#pragma unroll
    for (int turn = 0; turn < HELD; ++turn) {
      const int index = turn * WARPGROUP + coords.thread;
      if (index < LENGTH) store_shared(address(coords, index), encode<Type::fp32>(decode<Source::TYPE>(held_[turn])));
    }
  }

  DEVICE Chunk read(const Arguments&, const ThreadCoords& coords, u32 chunk, const Region&, u32 /*buffer*/) const {
    Chunk result;
    float* values = result.values;
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += 4) {
      if constexpr (PER_ROW) {
#pragma unroll
        for (int part = value; part < value + 4; ++part)
          values[part] = part % 2 ? values[part - 1] : part >= 4 ? values[part - 4] : at_row(coords, chunk, part);
      } else {
        load_shared_pair(address(coords, Chunk::first_column(chunk) + Chunk::column(coords, value)), values[value],
                         values[value + 1]);
        values[value + 2] = values[value], values[value + 3] = values[value + 1];
      }
    }
    return result;
  }

 protected:
  DEVICE static u32 address(const ThreadCoords& coords, u32 index) {
    return Shared::vector<INDEX>(coords.consumer) + 4 * index;
  }

 private:
  DEVICE static float at_row(const ThreadCoords& coords, u32 chunk, int value) {
    return decode<Type::fp32>(load_shared<4>(address(coords, Chunk::first_row(chunk) + Chunk::row(coords, value))));
  }

  u32 held_[HELD];
};

// One value for each of a few rows or columns, which comes as partial sums. Each warp finishes every fourth.
template <int INDEX>
class SummedInput : public VectorInput<INDEX> {
  using Source = Matrix<INDEX>;
  using Vector = VectorInput<INDEX>;
  static constexpr int WARPS = WARPGROUP / WARP, HELD = smaller(Vector::LENGTH, MOST_FINISHED_ROWS) / WARPS;

 public:
  DEVICE void load_ahead(const Arguments& arguments, const ThreadCoords& coords, const Region& slice) {
    const Source source(arguments, slice.batch);
    const int first = Vector::PER_ROW ? slice.row : slice.column;
    const int present = Vector::PER_ROW ? slice.rows : slice.columns;
    reduce_rows<Partial::sum, true>(totals_, arguments.partial_count, coords.lane(), [&](int turn) -> const char* {
      const int index = turn * WARPS + coords.warp(), line = first + index;
      return index >= present ? nullptr : Vector::PER_ROW ? source.at(line, 0) : source.at(0, line);
    });
    for (float& total : totals_) total = divided(total, arguments.partial_divisor);
  }

  DEVICE void begin(const ThreadCoords& coords) const {
#pragma unroll
    for (int turn = 0; turn < HELD; ++turn)
      if (coords.lane() == 0)
        store_shared(Vector::address(coords, turn * WARPS + coords.warp()), bits_of(totals_[turn]));
  }

 private:
  float totals_[HELD];
};

// A value for each element. It is pulled into L2 during the main loop, and comes from there through
// `InputStream` or, where TMA cannot address it, directly. A chunk is read before it is stored, so
// the matrix may be the output itself.
template <int INDEX>
class MatrixInput {
  using Source = Matrix<INDEX>;

 public:
  DEVICE void load_ahead(const Arguments& arguments, const ThreadCoords& coords, const Region& slice) const {
    constexpr int PER_CACHE_LINE = 128 / Source::ELEMENT_BYTES;
    constexpr int PIECES = ceil_div(Source::position(WARP_M, WARP_N), PER_CACHE_LINE);
    const Source source(arguments, slice.batch);
#pragma unroll 1
    for (u32 index = coords.thread; index < Source::line(WARP_M, WARP_N) * PIECES; index += WARPGROUP) {
      const u32 line = index / PIECES, position = index % PIECES * PER_CACHE_LINE;
      const u32 down = Source::line(line, position), right = Source::position(line, position);
      if (slice.contains(down, right)) prefetch_to_l2(source.at(slice.row + down, slice.column + right));
    }
  }

  DEVICE void begin(const ThreadCoords&) const {}

  DEVICE Chunk read(const Arguments& arguments, const ThreadCoords& coords, u32, const Region& region,
                    u32 buffer) const {
    if constexpr (Source::STAGED)
      return StagedChunk<INDEX>::read(Shared::staging<INDEX>(coords.consumer, buffer), coords);
    const ThreadElements<INDEX> elements(arguments, coords, region);
    Chunk result;
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value)
      result.values[value] =
          decode<Source::TYPE>(load_global_if<Source::ELEMENT_BYTES>(elements.inside(value), elements.at(value)));
    return result;
  }
};

// The inputs from INDEX on, as one object.
template <int INDEX = FIRST_INPUT>
struct Inputs {
  static constexpr bool IS_VECTOR =
      Matrix<INDEX>::ACCESS == Access::per_row || Matrix<INDEX>::ACCESS == Access::per_column;
  using Vector = Conditional<TRAITS[INDEX].partial == Partial::none, VectorInput<INDEX>, SummedInput<INDEX>>;
  Conditional<IS_VECTOR, Vector, MatrixInput<INDEX>> first;
  Inputs<INDEX + 1> rest;

  // Calls `visit(input, number)` for each.
  template <class Visit>
  DEVICE void for_each(Visit&& visit) { visit(first, INDEX - FIRST_INPUT), rest.for_each(visit); }
};

template <>
struct Inputs<FIRST_OUTPUT> {
  template <class Visit>
  DEVICE void for_each(Visit&&) {}
};
