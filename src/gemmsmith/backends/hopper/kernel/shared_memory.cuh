// The one place that lays out shared memory. Addresses are 32-bit offsets in the shared window.
#pragma once
#include "arguments.cuh"
#include "geometry.cuh"
#include "ptx/memory.cuh"

constexpr int SWIZZLE_PERIOD = 1024;

// Lines as TMA writes and wgmma reads them. They are cut into panels SPAN bytes wide,
// and the 16-byte pieces of a line are permuted so that 8 lines cover all banks.
template <int LINE_COUNT, int LINE_LENGTH, int ELEMENT_BYTES, int PANEL_SPAN>
struct SwizzledLines {
  static constexpr int LINES = LINE_COUNT, LENGTH = LINE_LENGTH, SPAN = PANEL_SPAN, PANEL_LENGTH = SPAN / ELEMENT_BYTES;
  static constexpr int PANELS = ceil_div(LENGTH, PANEL_LENGTH), PANEL_BYTES = LINES * SPAN;
  static constexpr int BYTES = round_up(PANELS * PANEL_BYTES, SWIZZLE_PERIOD);

  // Where the hardware is told that a box starts; it applies the permutation itself.
  DEVICE static constexpr u32 unswizzled(u32 line, u32 position) {
    return position / PANEL_LENGTH * PANEL_BYTES + line * SPAN + position % PANEL_LENGTH * ELEMENT_BYTES;
  }
  DEVICE static constexpr u32 offset(u32 line, u32 position) {
    return unswizzled(line, position) ^ line * SPAN / 128 % (SPAN / 16) * 16;
  }
  // Goes on from an address by a constant, in few instructions. It must not carry within 8 lines or within a panel.
  DEVICE static constexpr u32 beyond(u32 address, u32 lines, u32 positions) {
    return (address ^ offset(lines, positions) % SPAN) + offset(lines, positions) / SPAN * SPAN;
  }
};

template <int INDEX, int ROWS, int COLUMNS, class Source = Matrix<INDEX>>
using SwizzledTile =
    SwizzledLines<Source::line(ROWS, COLUMNS), Source::position(ROWS, COLUMNS), Source::ELEMENT_BYTES, Source::SPAN>;

// How many of an operand's elements one step takes along K, and how many of its rows an element holds.
template <int INDEX>
constexpr int STEP_LENGTH =
    INDEX >= ADAPTER_A ? ADAPTER_K : is_packed(Matrix<INDEX>::TYPE) && !is_turned(INDEX) ? TILE_K / 2 : TILE_K;
template <int INDEX>
constexpr int ELEMENT_ROWS = is_turned(INDEX) ? 2 : 1;

using TileA = SwizzledTile<OPERAND_A, TILE_M / ELEMENT_ROWS<OPERAND_A>, STEP_LENGTH<OPERAND_A>>;
using TileB = SwizzledTile<OPERAND_B, TILE_N, STEP_LENGTH<OPERAND_B>>;

// Where wgmma cannot read an fp32 operand B as it lands, the producer rewrites it in its place.
DEVICE constexpr bool is_tf32_as_loaded(int operand) {
  return MAIN_LOOP == MainLoopKind::tf32 && TRAITS[operand].row_major && TRAITS[operand].access == Access::tma;
}
constexpr bool CONVERTS_B =
    MAIN_LOOP == MainLoopKind::split || (MAIN_LOOP == MainLoopKind::tf32 && !is_tf32_as_loaded(OPERAND_B));
using ConvertedB = Conditional<MAIN_LOOP == MainLoopKind::split, SwizzledLines<TILE_N, 3 * TILE_K, 2, 2 * FP32_K>,
                               SwizzledLines<TILE_N, TILE_K, 4, 4 * FP32_K>>;

template <int INDEX>
using ChunkTile = SwizzledTile<INDEX, WGMMA_M, CHUNK_N>;

// The bytes that one consumer needs for the epilogue's tensors before END.
template <int END>
DEVICE constexpr u32 vector_bytes_before() {
  u32 values = 0;
  for_each_index<FIRST_INPUT, END>([&]<int INDEX>() {
    if (INDEX < FIRST_OUTPUT && Matrix<INDEX>::ACCESS == Access::per_row) values += WARP_M;
    if (INDEX < FIRST_OUTPUT && Matrix<INDEX>::ACCESS == Access::per_column) values += WARP_N;
    if (Matrix<INDEX>::ACCESS == Access::quantized) values += WARPGROUP / WARP;  // Each warp's maximum.
    if (INDEX >= FIRST_OUTPUT && TRAITS[INDEX].partial == Partial::row_sum &&
        Matrix<INDEX>::ACCESS == Access::per_column)
      values += WARPGROUP / WARP * CHUNK_N;  // Each warp's sums.
  });
  return values * sizeof(float);
}

template <int END>
DEVICE constexpr u32 staging_bytes_before() {
  u32 bytes = 0;
  for_each_index<FIRST_INPUT, END>([&]<int INDEX>() {
    if constexpr (Matrix<INDEX>::STAGED) bytes += ChunkTile<INDEX>::BYTES;
  });
  return bytes;
}

template <int END>
DEVICE constexpr u32 bundle_bytes_before() {
  u32 bytes = 0;
  for_each_index<FIRST_OUTPUT, END>([&]<int INDEX>() {
    if constexpr (is_bundled(INDEX)) bytes += BUNDLE_CHUNKS * ChunkTile<INDEX>::BYTES;
  });
  return bytes;
}

// The words that hold the scales of SCALED_K codes of a line. Along K, those codes are a round.
DEVICE constexpr int round_words(int operand) {
  if (!stages_scales(operand)) return 0;
  const TensorTraits scales = TRAITS[scales_of(operand)];
  return ceil_div(SCALED_K, is_turned(operand) ? scales.span : scales.block_depth) * bytes_of(scales.type) / 4;
}

// What a stage has of the scales of the operands before `operand`.
DEVICE constexpr u32 scale_bytes_before(int operand) {
  if (operand-- == 0) return 0;
  const u32 rows = side_of(operand) == OPERAND_A ? TILE_M : TILE_N;
  return scale_bytes_before(operand) + round_words(operand) * 4 * rows * (TILE_K / SCALED_K);
}

// The epilogue's regions come first, so a kernel with no main loop can leave the rest out.
struct Shared {
  static constexpr u32 STAGING_BYTES = staging_bytes_before<TENSORS>();
  static constexpr u32 VECTOR_BYTES = vector_bytes_before<TENSORS>(), BUNDLE_BYTES = bundle_bytes_before<TENSORS>();
  static constexpr u32 A_BYTES = TileA::BYTES, B_BYTES = larger(TileB::BYTES, CONVERTS_B * ConvertedB::BYTES);
  static constexpr u32 SECOND_BYTES = DUAL_SIDE == OPERAND_A ? A_BYTES : DUAL_SIDE == OPERAND_B ? B_BYTES : 0;
  static constexpr u32 TILE_BYTES = A_BYTES + B_BYTES + SECOND_BYTES;
  static constexpr u32 STAGE_BYTES = TILE_BYTES + round_up(scale_bytes_before(FIRST_INPUT), SWIZZLE_PERIOD);
  static constexpr u32 ACCUM_BYTES = PRODUCTS * WGMMA_M * CHUNK_N * sizeof(float);
  // What one warpgroup receives in an on-chip reduction. Inboxes reuse the drained ring.
  static constexpr u32 INBOX_BYTES =
      REDUCES_ON_CHIP ? round_up(CHUNKS, BUNDLE_CHUNKS * ON_CHIP_SPLITS) * ACCUM_BYTES : 0;
  static constexpr u32 GROUP_BYTES = LISTED ? (1 + CONSUMERS) * sizeof(TensorMap) : GROUPED ? 8 * (MARKS + 1) : 0;

  static constexpr u32 QUANTIZED_BUNDLES = CONSUMERS * STAGING_BUFFERS * STAGING_BYTES;
  static constexpr u32 GROUPS = QUANTIZED_BUNDLES + CONSUMERS * BUNDLE_BYTES;
  static constexpr u32 VECTORS = GROUPS + GROUP_BYTES;
  static constexpr u32 INPUT_BARRIERS = VECTORS + CONSUMERS * VECTOR_BYTES;
  static constexpr u32 FULL = INPUT_BARRIERS + 8 * CONSUMERS * STAGING_BUFFERS;
  static constexpr u32 EMPTY = FULL + 8 * STAGES;
  static constexpr u32 CONVERTED = EMPTY + 8 * STAGES;
  static constexpr u32 TURNS = CONVERTED + 8 * STAGES * CONVERTS_B;
  static constexpr u32 INBOX_BARRIERS = TURNS + 8 * 2;
  static constexpr u32 TICKET = INBOX_BARRIERS + 8 * CONSUMERS;
  static constexpr u32 RING = round_up(TICKET + 8, SWIZZLE_PERIOD);
  static constexpr u32 BYTES = RING + larger(STAGES * STAGE_BYTES, CONSUMERS * INBOX_BYTES);

  template <int INDEX>
  DEVICE static u32 staging(u32 consumer, u32 buffer) {
    return shared_base() + (consumer * STAGING_BUFFERS + buffer) * STAGING_BYTES + staging_bytes_before<INDEX>();
  }
  template <int INDEX>
  DEVICE static u32 vector(u32 consumer) {
    return shared_base() + VECTORS + consumer * VECTOR_BYTES + vector_bytes_before<INDEX>();
  }
  template <int INDEX>
  DEVICE static u32 bundle(u32 consumer) {
    return shared_base() + QUANTIZED_BUNDLES + consumer * BUNDLE_BYTES + bundle_bytes_before<INDEX>();
  }
  DEVICE static u32 mark(u32 index) { return shared_base() + GROUPS + 8 * index; }
  DEVICE static u32 draft_map(u32 owner) { return shared_base() + GROUPS + sizeof(TensorMap) * owner; }
  DEVICE static u32 input_barrier(u32 consumer, u32 buffer) {
    return shared_base() + INPUT_BARRIERS + 8 * (consumer * STAGING_BUFFERS + buffer);
  }
  DEVICE static u32 full(u32 stage) { return shared_base() + FULL + 8 * stage; }
  DEVICE static u32 empty(u32 stage) { return shared_base() + EMPTY + 8 * stage; }
  DEVICE static u32 converted(u32 stage) { return shared_base() + CONVERTED + 8 * stage; }
  DEVICE static u32 turn(u32 team) { return shared_base() + TURNS + 8 * team; }
  DEVICE static u32 inbox_barrier(u32 consumer) { return shared_base() + INBOX_BARRIERS + 8 * consumer; }
  DEVICE static u32 ticket() { return shared_base() + TICKET; }
  DEVICE static u32 operand(int index, u32 stage) {
    const u32 before = (place_of(index) > OPERAND_A) * A_BYTES + (place_of(index) > OPERAND_B) * B_BYTES;
    return shared_base() + RING + stage * STAGE_BYTES + before;
  }
  template <int INDEX>
  DEVICE static u32 scales(u32 stage) {
    constexpr u32 BEFORE = TILE_BYTES + scale_bytes_before(INDEX);
    return shared_base() + RING + stage * STAGE_BYTES + BEFORE;
  }
  DEVICE static u32 inbox(u32 consumer) { return shared_base() + RING + consumer * INBOX_BYTES; }
};
static_assert(Shared::BYTES == SHARED_BYTES && Shared::FULL == EPILOGUE_SHARED_BYTES, "the planner disagrees");
