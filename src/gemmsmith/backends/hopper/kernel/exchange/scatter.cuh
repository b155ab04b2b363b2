// A reduce-scatter, for one consumer warpgroup. Its part of another rank's piece goes into the outbox, and to its part
// of its own it adds the inbox's, in the order of their turns.
//
// Threads store the parts themselves, so a release orders them. One that followed TMA's stores would not.
#pragma once
#include "epilogue/region.cuh"
#include "exchange/signals.cuh"
#include "ptx/numbers.cuh"

// A thread's values of one chunk, as they travel.
class SentChunk {
  static constexpr int BYTES = bytes_of(PARTIAL_TYPE), SQUARE_BYTES = SQUARE * SQUARE * BYTES;
  static constexpr bool PAIRS = !SWAPPED, PACKED = PAIRS && BYTES == 2;

 public:
  static constexpr int REGISTERS = PACKED ? CHUNK_VALUES / 2 : CHUNK_VALUES;
  using Bits = u32[REGISTERS];

  DEVICE SentChunk(const TileGrid& grid, const ThreadCoords& coords, const Region& chunk)
      : corner_(chunk.shifted(coords.warp() * 16, 0)),
        line_bytes_(i64(ceil_div(SWAPPED ? grid.m : grid.n, SQUARE)) * SQUARE_BYTES) {
    const u32 row = Chunk::row(coords, 0) % SQUARE, column = Chunk::column(coords, 0);
    first_ = distance(corner_.row, corner_.column) + (SWAPPED ? column * SQUARE + row : row * SQUARE + column) * BYTES;
  }

  DEVICE void store(char* slot, const AccumChunk& part) const {
    for_each_pair(slot, [&](int value, bool inside, char* place) {
      const float left = part.values[value], right = part.values[value + 1];
      if constexpr (PACKED) return store_global_if<4>(inside, place, encode_pair<PARTIAL_TYPE>(left, right));
      if constexpr (PAIRS) return store_global_pair_if(inside, place, left, right);
      store_global_if<BYTES>(inside, place, encode<PARTIAL_TYPE>(left));
      store_global_if<BYTES>(inside, place + SQUARE * BYTES, encode<PARTIAL_TYPE>(right));
    });
  }

  // Zeros unless it is `wanted`.
  DEVICE void load(bool wanted, char* slot, Bits& bits) const {
    for_each_pair(slot, [&](int value, bool inside, char* place) {
      if constexpr (PACKED) {
        bits[value / 2] = load_global_if<4>(wanted && inside, place);
      } else if constexpr (PAIRS) {
        load_global_pair_if(wanted && inside, place, bits[value], bits[value + 1]);
      } else {
        bits[value] = load_global_if<BYTES>(wanted && inside, place);
        bits[value + 1] = load_global_if<BYTES>(wanted && inside, place + SQUARE * BYTES);
      }
    });
  }

  DEVICE static void add(const Bits& bits, AccumChunk& total) {
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; ++value)
      total.values[value] += decode<PARTIAL_TYPE>(PACKED ? bits[value / 2] >> value % 2 * 16 : bits[value]);
  }

 private:
  // Between two squares. They follow each other along the caller's rows.
  DEVICE i64 distance(u32 rows, u32 columns) const {
    return (SWAPPED ? columns : rows) / SQUARE * line_bytes_ + i64((SWAPPED ? rows : columns) / SQUARE) * SQUARE_BYTES;
  }

  template <class Visit>
  DEVICE void for_each_pair(char* slot, Visit&& visit) const {
#pragma unroll
    for (int value = 0; value < CHUNK_VALUES; value += 2) {
      const int down = Chunk::row(ThreadCoords{}, value), right = Chunk::column(ThreadCoords{}, value);
      visit(value, corner_.contains(down, right), slot + first_ + distance(down, right));
    }
  }

  Region corner_;
  i64 line_bytes_, first_;
};

class Scatter {
  static constexpr int IN_FLIGHT = larger(1, 32 / SentChunk::REGISTERS);

 public:
  // Before a unit. A release is slow, so there is one for each piece and not for each tile.
  DEVICE void move_to(const Arguments& arguments, const ThreadCoords& coords, const Region& slice) {
    const u32 turn = Signals(arguments).turn_of(slice.batch);
    if (turn != turn_) signal(arguments, coords);
    turn_ = turn;
    if (!is_own(arguments) && slice.contains(0, 0))
      unsignalled_ += ceil_div(smaller(slice.rows, WARP_M), SQUARE) * ceil_div(smaller(slice.columns, WARP_N), SQUARE);
  }

  // Counts the squares that are in the outbox.
  DEVICE void signal(const Arguments& arguments, const ThreadCoords& coords) {
    if (unsignalled_ == 0) return;
    coords.sync_warpgroup();  // Orders every thread's stores before the release.
    if (coords.thread == 0) Signals(arguments).count(turn_, unsignalled_);
    sync_warp();
    unsignalled_ = 0;
  }

  DEVICE void await_parts(const Arguments& arguments, const ThreadCoords& coords) const {
    if (!is_own(arguments)) return;
    const u32 chunks = arguments.exchange.chunks, end = foreign_turns(arguments);
#pragma unroll 1
    for (u32 turn = turn_ - end + coords.thread * chunks; turn < end; turn += WARPGROUP * chunks)
      Signals(arguments).await_flag(turn);
    coords.sync_warpgroup();  // Orders each acquire before every thread's reads.
  }

  // Says whether the chunk is this rank's. If so, `part` has become the sum.
  DEVICE bool sum_or_send(const Arguments& arguments, const ThreadCoords& coords, const Region& region,
                          AccumChunk& part) const {
    const ExchangeArguments& exchange = arguments.exchange;
    const SentChunk sent(arguments.grid, coords, region);
    if (!is_own(arguments)) return sent.store(exchange.outbox + turn_ * exchange.slot_bytes, part), false;
    const u32 end = foreign_turns(arguments);
#pragma unroll 1
    for (u32 first = turn_ - end; first < end; first += IN_FLIGHT * exchange.chunks) {
      SentChunk::Bits parts[IN_FLIGHT];
#pragma unroll
      for (u32 index = 0, turn = first; index < IN_FLIGHT; ++index, turn += exchange.chunks)
        sent.load(turn < end, exchange.inbox + turn * exchange.slot_bytes, parts[index]);
#pragma unroll
      for (const SentChunk::Bits& bits : parts) SentChunk::add(bits, part);
    }
    return true;
  }

 private:
  DEVICE static u32 foreign_turns(const Arguments& arguments) {
    return arguments.exchange.pieces - arguments.exchange.chunks;
  }
  DEVICE bool is_own(const Arguments& arguments) const { return turn_ >= foreign_turns(arguments); }

  u32 turn_ = 0, unsignalled_ = 0;
};
