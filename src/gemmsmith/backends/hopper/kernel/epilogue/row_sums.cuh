// The sums along the caller's rows that one epilogue starts and the next finishes, as a norm between them needs.
// Each order of addition is fixed, so neither kernel's tile changes a bit.
#pragma once
#include "epilogue/vector_input.cuh"
#include "finish/reducing.cuh"

// Stores one sum for every ROW_SUM_SIZE columns. It adds those 8 apart, then each 8 neighbours as a binary tree,
// and then the four results in turn.
template <int INDEX>
class RowSumOutput {
  using Target = Matrix<INDEX>;
  using Sum = Reducing<Partial::sum>;
  static constexpr int WARPS = WARPGROUP / WARP;
  static constexpr bool SWAPPED = Target::ACCESS == Access::per_column;
  static_assert(BUNDLE_M == WGMMA_M && (SWAPPED ? BUNDLE_M : BUNDLE_N) == ROW_SUM_SIZE && (SWAPPED || CHUNK_N >= 16));

 public:
  // For a whole warpgroup, which passes the chunks of a bundle in order. `total` is carried from one to the next.
  DEVICE static void store(const Arguments& arguments, const ThreadCoords& coords, const Region& slice, u32 chunk,
                           const Chunk& terms, float& total) {
    const Target target(arguments, slice.batch);
    if constexpr (SWAPPED) {
      store_swapped(target, coords, slice.chunk(chunk), terms);
    } else {
      const u32 place = chunk % BUNDLE_CHUNKS;
      total = add_along_rows(place == 0 ? 0.0f : total, coords, slice.chunk(chunk), terms);
      const Region bundle = slice.chunk(chunk - place);
      const u32 down = Chunk::row(coords, coords.lane() % 2 * 2);
      store_global_if<4>(place == BUNDLE_CHUNKS - 1 && coords.lane() % 4 < 2 && bundle.contains(down, 0),
                         target.at(bundle.row + down, bundle.column / ROW_SUM_SIZE), bits_of(total));
    }
  }

 private:
  // An even lane gets its upper row's sum, and an odd one its lower row's.
  DEVICE static float add_along_rows(float total, const ThreadCoords& coords, const Region& region,
                                     const Chunk& terms) {
    const auto term = [&](int value) {
      return int(Chunk::column(coords, value)) < region.columns ? terms.values[value] : 0.0f;
    };
    const auto pair = [&](int value) { return term(value) + term(value + 4); };
#pragma unroll
    for (int first = 0; first < CHUNK_VALUES; first += 8) {
      float rows[] = {pair(first) + pair(first + 1), pair(first + 2) + pair(first + 3)};
      const float half = reduce_and_scatter<Sum, 1>(rows, coords.lane());
      total += half + from_lane_xor(half, 2);
    }
    return total;
  }

  // A sum runs down the chunk, and each warp holds 16 of its terms.
  DEVICE static void store_swapped(const Target& target, const ThreadCoords& coords, const Region& region,
                                   const Chunk& terms) {
    const auto term = [&](int value) {
      const bool exists = value < CHUNK_VALUES && int(Chunk::row(coords, value)) < region.rows;
      return exists ? terms.values[value % CHUNK_VALUES] : 0.0f;
    };
    const auto address = [&](u32 warp, u32 column) {
      return Shared::vector<INDEX>(coords.consumer) + 4 * (warp * CHUNK_N + column);
    };
    const auto value_of = [](int part) { return part / 2 * 4 + part % 2; };
    coords.sync_warpgroup();  // The last chunk's sums have been read.
#pragma unroll
    for (int first = 0; first < CHUNK_VALUES; first += 16) {
      float parts[8];
#pragma unroll
      for (int part = 0; part < 8; ++part)
        parts[part] = term(first + value_of(part)) + term(first + value_of(part) + 2);
      const float of_warp = reduce_and_scatter<Sum, 4>(parts, coords.lane());
      const u32 column = Chunk::column(coords, first + value_of(coords.lane() / 4));
      if (column < CHUNK_N) store_shared(address(coords.warp(), column), bits_of(of_warp));
    }
    coords.sync_warpgroup();  // Orders these stores before their reads.
    float total = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp)
      total += decode<Type::fp32>(load_shared<4>(address(warp, coords.thread % CHUNK_N)));
    store_global_if<4>(coords.thread < CHUNK_N && region.contains(0, coords.thread),
                       target.at(region.row / ROW_SUM_SIZE, region.column + coords.thread), bits_of(total));
  }
};

// A vector input that comes as such sums. A team of lanes takes as many rows as it has lanes, and each keeps one.
template <int INDEX>
class RowSumInput : public VectorInput<INDEX> {
  using Source = Matrix<INDEX>;
  using Vector = VectorInput<INDEX>;
  static constexpr int TEAM = 8, QUADS = 2;  // Each lane loads this many of a row at once.

 public:
  DEVICE void load_ahead(const Arguments& arguments, const ThreadCoords& coords, const Region& slice) {
    const Source source(arguments, slice.batch);
    const int present = Vector::PER_ROW ? slice.rows : slice.columns;
    const int end = present < Vector::LENGTH ? present : Vector::LENGTH;
    int pitch = (Vector::PER_ROW ? source.at(1, 0) : source.at(0, 1)) - source.at(0, 0), thread = coords.thread;
    pin_register(pitch), pin_register(thread);  // Or what follows from them would be kept through the main loop.
    const char* corner = Vector::PER_ROW ? source.at(slice.row, 0) : source.at(0, slice.column);
#pragma unroll
    for (int turn = 0; turn < Vector::HELD; ++turn) {
      const int first = turn * WARPGROUP + thread / TEAM * TEAM;
      const float total = team_sums(corner + i64(first) * pitch, pitch, end - first, arguments.partial_count, thread);
      this->held_[turn] = bits_of(divided(total, arguments.partial_divisor));
    }
  }

 private:
  // Rows are padded to whole quads, with anything.
  DEVICE static float team_sums(const char* first, i64 pitch, int rows, u32 count, u32 thread) {
    float totals[TEAM] = {};
#pragma unroll 1
    for (u32 start = 0; start < count; start += 4 * TEAM * QUADS) {
      const auto place = [&](int load) { return start + 4 * (load % QUADS * TEAM + thread % TEAM); };
      Words quads[TEAM * QUADS];
#pragma unroll
      for (int load = 0; load < TEAM * QUADS; ++load)
        quads[load] = load_global_words_if(load / QUADS < rows && place(load) < count,
                                           first + load / QUADS * pitch + 4ull * place(load));
#pragma unroll
      for (int load = 0; load < TEAM * QUADS; ++load) {
        const auto at = [&](int part) {
          return part == 0 || place(load) + part < count ? decode<Type::fp32>(quads[load].bits[part]) : 0.0f;
        };
        totals[load / QUADS] += (at(0) + at(1)) + (at(2) + at(3));
      }
    }
    return reduce_and_scatter<Reducing<Partial::sum>, 1>(totals, thread);
  }
};
