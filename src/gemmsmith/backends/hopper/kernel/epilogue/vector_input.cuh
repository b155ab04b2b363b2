// An input with one value for each row or column, such as a bias. It waits out the main loop in a register or
// two, and is then shared by the warpgroup as fp32.
#pragma once
#include "epilogue/region.cuh"
#include "ptx/numbers.cuh"
#include "shared_memory.cuh"

template <int INDEX>
class VectorInput {
  using Source = Matrix<INDEX>;

 protected:
  static constexpr bool PER_ROW = Source::ACCESS == Access::per_row;
  static constexpr int LENGTH = PER_ROW ? WARP_M : WARP_N, HELD = ceil_div(LENGTH, WARPGROUP);
  u32 held_[HELD];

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

 private:
  DEVICE static u32 address(const ThreadCoords& coords, u32 index) {
    return Shared::vector<INDEX>(coords.consumer) + 4 * index;
  }
  DEVICE static float at_row(const ThreadCoords& coords, u32 chunk, int value) {
    return decode<Type::fp32>(load_shared<4>(address(coords, Chunk::first_row(chunk) + Chunk::row(coords, value))));
  }
};
