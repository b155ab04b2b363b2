// Quantises contiguous matrices.
#include "formats/regions.cuh"

constexpr int BLOCKS_PER_SM = 4 / HELD;  // Each thread loads just once, so it takes many to keep memory busy.

struct Memory {
  DEVICE static void fill(const Arguments& arguments, PlacedPiece& piece, u64, u32) {
    load_piece(piece, piece.present, arguments.values + piece.first * BYTES);
  }
};

KERNEL(THREADS, BLOCKS_PER_SM) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) { quantize_region<Memory>(arguments); }
