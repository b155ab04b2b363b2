// Turns a matrix of int4 into `fp8_group`, exactly. Each thread makes one vector of codes, which is half a piece.
#include "config.cuh"
#include "formats/four_bits.cuh"
#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

// Strides count elements. `small/copies.py` mirrors these.
struct Arguments {
  const char *codes, *scales;
  char *wide_codes, *wide_scales;
  u64 rows, columns, codes_pitch, scales_row_stride, scales_column_stride, wide_scales_pitch;
};

constexpr u32 WIDTH = sizeof(Words), PIECE = 32, GROUP = 128;

KERNEL(THREADS, 2048 / THREADS) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u64 number = u64(block_index()) * THREADS + thread_index();
  const u32 per_row = arguments.columns / WIDTH;
  const u32 row = number >> 32 ? number / per_row : u32(number) / per_row;
  const u32 column = (number - u64(row) * per_row) * WIDTH, group = column / GROUP;
  follow_previous_kernel();
  if (row >= arguments.rows) return;

  const Words piece =
      load_global_words_if(true, arguments.codes + row * arguments.codes_pitch + column / PIECE * WIDTH);
  const char* held =
      arguments.scales + (row * arguments.scales_row_stride + group * arguments.scales_column_stride) * bytes_of(SCALE);
  const u32 scale = load_global_if<4>(true, held);
  const u32 zero = bytes_of(SCALE) > 4 ? load_global_if<4>(true, held + 4) : scale;
  Words wide = {};
#pragma unroll
  for (int pair = 0; pair < WIDTH / 2; ++pair) {
    const u32 codes = uint4_pair(piece.bits[pair % 4], (column % PIECE + 2 * pair) / 8);
    wide.bits[pair / 2] |= narrow_to_e4m3_pair(less_zero<Type::fp16>(codes, zero)) << pair % 2 * 16;
  }
  store_global_words(arguments.wide_codes + number * WIDTH, wide);
  store_global_if<4>(column % GROUP == 0, arguments.wide_scales + 4 * (group * arguments.wide_scales_pitch + row),
                     bits_of(scale_in<SCALE>(scale)));
}
