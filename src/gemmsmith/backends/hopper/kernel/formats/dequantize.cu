// Turns matrices of codes into contiguous values. Each thread takes a piece of a row.
#include "config.cuh"
#include "formats/coded_piece.cuh"
#include "ptx/threads.cuh"

// Strides count elements. `small/nodes.py` mirrors these.
struct Strides { u64 matrix, row, column; };
struct Arguments {
  const char *codes, *scales, *global_scale;
  char* values;
  u64 matrices, rows, columns;
  Strides of_codes, of_scales, of_global_scale;
};

using Piece = CodedPiece<CODE, SCALE, BLOCK_COLUMNS>;
constexpr int BYTES = bytes_of(TYPE), PER_VECTOR = sizeof(Words) / BYTES;

DEVICE u64 offset(const Strides& strides, u64 matrix, u64 row, u64 column) {
  return matrix * strides.matrix + row * strides.row + column * strides.column;
}

KERNEL(THREADS, 4) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u64 number = u64(block_index()) * THREADS + thread_index();
  const u32 per_row = ceil_div(arguments.columns, Piece::WIDTH), rows = arguments.rows;
  const u32 line = number >> 32 ? number / per_row : u32(number) / per_row;
  const u32 matrix = line / rows, row = line % rows, column = (number - u64(line) * per_row) * Piece::WIDTH;
  follow_previous_kernel();
  if (matrix >= arguments.matrices) return;

  Piece piece;
  const char* codes = arguments.codes + offset(arguments.of_codes, matrix, row, 0) + column / Piece::PER_BYTE;
  piece.load(arguments.columns - column, codes, [&](u32 element) {
    const u64 place = offset(arguments.of_scales, matrix, row / BLOCK_ROWS, (column + element) / BLOCK_COLUMNS);
    return arguments.scales + place * bytes_of(SCALE);
  });
  const char* outer = arguments.global_scale + 4 * offset(arguments.of_global_scale, matrix, row, 0);
  const float factor = HAS_GLOBAL_SCALE ? decode<Type::fp32>(load_global_if<4>(true, outer)) : 1.0f;
  char* target = arguments.values + (line * arguments.columns + column) * BYTES;
#pragma unroll
  for (int first = 0; first < Piece::WIDTH; first += PER_VECTOR) {
    Words words = {};
#pragma unroll
    for (int place = 0; place < PER_VECTOR; ++place) {
      const u32 bits = encode<TYPE>(piece[first + place] * factor);
      if constexpr (ALIGNED) words.bits[place * BYTES / 4] |= bits << place * BYTES % 4 * 8;
      else store_global_if<BYTES>(first + place < piece.present, target + (first + place) * BYTES, bits);
    }
    if (ALIGNED && first < piece.present) store_global_words(target + first * BYTES, words);
  }
}
