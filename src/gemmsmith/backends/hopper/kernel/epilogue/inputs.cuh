// The epilogue's input tensors. `load_ahead` runs before the main loop, `begin` after it, and
// `read` for each chunk.
#pragma once
#include "epilogue/row_sums.cuh"
#include "epilogue/staging.cuh"
#include "epilogue/vector_input.cuh"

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
  using Vector = Conditional<TRAITS[INDEX].partial == Partial::row_sum, RowSumInput<INDEX>, VectorInput<INDEX>>;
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
