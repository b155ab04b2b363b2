// One operand's tile: where it lies in global memory and in a stage, and how wgmma reads it there.
// The loaders in load/ take it from the one to the other.
//
// Past the end of K a stage holds zeros. Past the last row it may hold anything, since no sum of such a row is stored.
#pragma once
#include "ptx/numbers.cuh"
#include "ptx/wgmma.cuh"
#include "shared_memory.cuh"

// Neighbours along K.
struct Octet {
  static constexpr int LENGTH = 8;
  Quad quads[2];

  DEVICE float& operator[](int k) { return quads[k / 4].values[k % 4]; }
};

// How far apart the two values are that a consumer's thread takes of an octet of operand A. TF32 and `ldmatrix` fix it.
// The split may pair any two if B's are paired alike, and of an M-major operand, only neighbours cover all banks.
constexpr int FRAGMENT_GAP = MAIN_LOOP == MainLoopKind::split && !TRAITS[OPERAND_A].row_major ? 1 : 4;

template <int INDEX>
struct Operand {
  static constexpr bool IS_A = side_of(INDEX) == OPERAND_A;
  static constexpr int ROWS = IS_A ? TILE_M : TILE_N;
  using Source = Matrix<INDEX>;
  using Tile = SwizzledTile<INDEX, ROWS / ELEMENT_ROWS<INDEX>, STEP_LENGTH<INDEX>>;
  static constexpr bool K_MAJOR = Source::ROW_MAJOR;

  DEVICE static u32 first_row(const Unit& unit, BlockCoords block) {
    return IS_A ? block.first_row(unit) : block.first_column(unit);
  }
  // How many of the tile's rows are inside the group.
  DEVICE static u32 rows_present(const Unit& unit, BlockCoords block) {
    return smaller(ROWS, excess(IS_A ? unit.rows.end : unit.columns.end, first_row(unit, block)));
  }

  // Blocks in one row of a cluster need the same A, and blocks in one column the same B.
  // By TMA, each of these sharers loads one share of the tile's lines and sends it to all.
  static constexpr int SHARERS = IS_A ? CLUSTER_N : CLUSTER_M, SHARE_LINES = Tile::LINES / SHARERS;
  DEVICE static u32 first_own_line(BlockCoords block) { return (IS_A ? block.column : block.row) * SHARE_LINES; }
  DEVICE static u32 own_lines(const Unit& unit, BlockCoords block) {
    return K_MAJOR ? smaller(SHARE_LINES, excess(rows_present(unit, block), first_own_line(block))) : SHARE_LINES;
  }

  // Bytes from the start of the tile to a wgmma operand that starts at (row, k).
  DEVICE static constexpr u32 distance(u32 row, u32 k) {
    return Tile::unswizzled(Source::line(row, k), Source::position(row, k));
  }
  DEVICE static u32 first_own_row(const ThreadCoords& coords) {
    return IS_A ? coords.row_in_tile() : coords.column_in_tile();
  }
  // For the start of this warpgroup's rows.
  DEVICE static u64 descriptor(u32 stage, const ThreadCoords& coords) {
    const u32 start = Shared::operand(INDEX, 0) + distance(first_own_row(coords), 0);
    return advance_descriptor(wgmma_descriptor<Tile::SPAN, K_MAJOR ? 16 : Tile::PANEL_BYTES>(start),
                              Shared::STAGE_BYTES, stage);
  }

  // The rest is for fp32, which threads read for themselves.
  DEVICE static u32 address(u32 stage, u32 row, u32 k) {
    return Shared::operand(INDEX, stage) + Tile::offset(Source::line(row, k), Source::position(row, k));
  }
  // The octet at an address whose k is a multiple of 8.
  DEVICE static Octet load_octet(u32 address) {
    Octet octet;
#pragma unroll
    for (int k = 0; k < Octet::LENGTH; k += K_MAJOR ? 4 : 1) {
      if constexpr (K_MAJOR) octet.quads[k / 4] = load_shared_quad(Tile::beyond(address, 0, k));
      else octet[k] = decode<Type::fp32>(load_shared<4>(Tile::beyond(address, k, 0)));
    }
    return octet;
  }
  DEVICE static u32 tf32_of(float value) {
    return Source::ACCESS == Access::tma ? bits_of(value) : round_to_tf32(value);  // TMA has rounded it.
  }
};

// The operands of each product.
template <int PRODUCT>
constexpr int A_OF = PRODUCT == 1 && DUAL_SIDE == OPERAND_A ? OPERAND_SECOND : OPERAND_A;
template <int PRODUCT>
constexpr int B_OF = PRODUCT == 1 && DUAL_SIDE == OPERAND_B ? OPERAND_SECOND : OPERAND_B;

// Calls `body.operator()<PRODUCT, ROW_BLOCK>()` for each wgmma that covers a part of a warpgroup's accumulators.
template <class Body>
DEVICE void for_each_wgmma(Body&& body) {
  for_each_index<0, PRODUCTS * WARP_M / WGMMA_M>(
      [&]<int INDEX>() { body.template operator()<INDEX % PRODUCTS, INDEX / PRODUCTS>(); });
}

// The shape of a loader, which is made for a unit: `Loader(arguments, unit, block, thread)`.
struct Loader {
  static constexpr bool BY_ASYNC_COPY = false;

  DEVICE static void prefetch_maps(const Arguments&) {}
  DEVICE void prefetch(const Unit&, u32 /*step*/) const {}

  // What TMA will count on each stage's barrier.
  DEVICE u32 tma_bytes() const { return 0; }
  // For one thread.
  DEVICE void load_by_tma(const TensorMap* /*maps*/, u32 /*step*/, u32 /*stage*/) const {}
  // For a whole warpgroup.
  DEVICE void load_by_threads(u32 /*step*/, u32 /*stage*/, u32 /*thread*/) const {}
};
