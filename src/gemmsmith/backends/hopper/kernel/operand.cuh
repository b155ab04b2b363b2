// One operand's way from global memory into a stage, and from there into wgmma.
#pragma once
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "shared_memory.cuh"

// Blocks in one row of a cluster need the same A, and blocks in one column the same B.
// Each of these sharers loads one share of the tile and sends it to all.
template <int INDEX>
class Operand {
  static constexpr bool IS_A = (INDEX == OPERAND_TWIN ? TWIN_OF : INDEX) == OPERAND_A;
  static constexpr int ROWS = IS_A ? TILE_M : TILE_N, SHARERS = IS_A ? CLUSTER_N : CLUSTER_M;
  using Source = Matrix<INDEX>;
  using Tile = SwizzledTile<INDEX, ROWS, TILE_K>;

 public:
  static constexpr bool K_MAJOR = Source::ROW_MAJOR;
  static constexpr bool BY_TMA = Source::ACCESS == Access::tma;
  static constexpr bool BY_ASYNC_COPY = !BY_TMA && Source::VECTOR_BYTES > Source::ELEMENT_BYTES;
  static constexpr int TMA_BYTES = BY_TMA ? Tile::PANELS * Tile::PANEL_BYTES : 0;

  DEVICE Operand(const Arguments& arguments, const Unit& unit, BlockSeat block)
      : arguments_(&arguments), source_(arguments, unit.batch),
        first_row_(IS_A ? block.first_row(unit) : block.first_column(unit)), share_(IS_A ? block.column : block.row) {
    for (u32 sharer = 0; sharer < SHARERS; ++sharer)
      sharers_ |= 1 << BlockSeat{IS_A ? block.row : sharer, IS_A ? sharer : block.column, block.split}.rank();
  }

  DEVICE static void prefetch_map(const Arguments& arguments) {
    if constexpr (BY_TMA) tma_prefetch_map(arguments.tensors[INDEX].map);
  }

  // Of all the tiles that need a part of an operand, only the first fetches it.
  DEVICE void prefetch(const Unit& unit, u32 step) const {
    if constexpr (BY_TMA)
      if ((IS_A ? unit.tile_column : unit.tile_row) == 0)
        for_each_box(step, [&](u32, Box box) { tma_prefetch(source_.map(), box); });
  }

  // For one thread.
  DEVICE void load_by_tma(u32 step, u32 stage) const {
    if constexpr (BY_TMA) {
      const u32 tile = Shared::operand(INDEX, stage), barrier = Shared::full(stage);
      for_each_box(step, [&](u32 offset, Box box) {
        if constexpr (SHARERS == 1) tma_load(tile + offset, source_.map(), box, barrier);
        else tma_multicast(tile + offset, source_.map(), box, barrier, sharers_);
      });
    }
  }

  // For a whole warpgroup. Takes any strides and alignment, and fills with zeros past the edges as TMA does.
  DEVICE void load_by_threads(u32 step, u32 stage, u32 thread) const {
    const u32 tile = Shared::operand(INDEX, stage);
    if constexpr (BY_ASYNC_COPY) copy_vectors(step, tile, thread);
    else if constexpr (!BY_TMA) gather_elements(step, tile, thread);
  }

  // Bytes from the start of the tile to a wgmma operand that starts at (row, k).
  DEVICE static constexpr u32 distance(u32 row, u32 k) {
    return Tile::unswizzled(Source::line(row, k), Source::position(row, k));
  }
  // For the start of this warpgroup's rows.
  DEVICE static u64 descriptor(u32 stage, const Seat& seat) {
    const u32 start = Shared::operand(INDEX, stage) + distance(IS_A ? seat.row_in_tile() : seat.column_in_tile(), 0);
    return wgmma_descriptor<Tile::SPAN, K_MAJOR ? 16 : Tile::PANEL_BYTES>(start);
  }

 private:
  template <class Visit>
  DEVICE void for_each_box(u32 step, Visit&& visit) const {
    const u32 k = step * TILE_K, line = share_ * (Tile::LINES / SHARERS);
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const u32 position = panel * Tile::PANEL_LENGTH;
      visit(Tile::unswizzled(line, position),
            Box{Source::position(first_row_, k) + position, Source::line(first_row_, k) + line, source_.layer()});
    }
  }

  // A run of up to WIDTH elements along a line, of which `present` are inside the matrix.
  struct Piece {
    u32 offset, present;
    const char* source;
  };

  template <int WIDTH>
  DEVICE Piece piece(u32 step, u32 index) const {
    const u32 rows = IS_A ? arguments_->m : arguments_->n, k = step * TILE_K;
    const u32 line_in_tile = index / (Tile::LENGTH / WIDTH), position_in_tile = index % (Tile::LENGTH / WIDTH) * WIDTH;
    const u32 line = Source::line(first_row_, k) + line_in_tile, lines = Source::line(rows, arguments_->k);
    const u32 position = Source::position(first_row_, k) + position_in_tile;
    const u32 length = Source::position(rows, arguments_->k);
    const bool inside = line < lines && position < length;
    return {Tile::offset(line_in_tile, position_in_tile), inside ? smaller(WIDTH, length - position) : 0,
            inside ? source_.along(line, position) : source_.along(0, 0)};
  }

  DEVICE void copy_vectors(u32 step, u32 tile, u32 thread) const {
    constexpr int WIDTH = Source::VECTOR_BYTES / Source::ELEMENT_BYTES;
#pragma unroll 4
    for (u32 index = thread; index < ROWS * TILE_K / WIDTH; index += WARPGROUP) {
      const Piece run = piece<WIDTH>(step, index);
      async_copy<Source::VECTOR_BYTES>(tile + run.offset, run.source, run.present * Source::ELEMENT_BYTES);
    }
  }

  // Through registers, with several pieces in flight before the first is needed.
  DEVICE void gather_elements(u32 step, u32 tile, u32 thread) const {
    constexpr int WIDTH = 8, PIECES = ROWS * TILE_K / WIDTH;
    constexpr int IN_FLIGHT = smaller(ceil_div(PIECES, WARPGROUP), GATHERED_PIECES);
#pragma unroll 1
    for (u32 first = thread; first < PIECES; first += IN_FLIGHT * WARPGROUP) {
      u32 elements[IN_FLIGHT][WIDTH], offsets[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        const Piece run = piece<WIDTH>(step, smaller(first + turn * WARPGROUP, PIECES - 1));
        const char* source = run.source;
        offsets[turn] = run.offset;
#pragma unroll
        for (int element = 0; element < WIDTH; ++element, source += source_.step() * Source::ELEMENT_BYTES)
          elements[turn][element] = load_global_if<Source::ELEMENT_BYTES>(element < run.present, source);
      }
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn)
        if (first + turn * WARPGROUP < PIECES) store_shared_halves(tile + offsets[turn], elements[turn]);
    }
  }

  const Arguments* arguments_;
  Source source_;
  u32 first_row_, share_;
  u16 sharers_ = 0;
};
