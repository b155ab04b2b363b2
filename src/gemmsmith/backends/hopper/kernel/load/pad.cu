// Copies an operand that TMA cannot address into padded lines. Each thread gathers one vector of a line.
#include "config.cuh"
#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

// Threads are numbered along the first axis, then the second, and so on. Axis ALONG counts the vectors of a line.
struct Axis {
  u64 size, source_bytes, target_bytes;
};

// `small/copies.py` mirrors it.
struct Arguments {
  const char* source;
  char* target;
  u64 length, step_bytes;  // Of the source's lines.
  Axis axes[AXES];
};

constexpr int WIDTH = sizeof(Words) / BYTES, PER_WORD = 4 / BYTES;

KERNEL(THREADS, 2048 / THREADS) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const char* source = arguments.source;
  char* target = arguments.target;
  u64 rest = u64(block_index()) * THREADS + thread_index();
  u32 present = 0;
#pragma unroll
  for (int number = 0; number < AXES; ++number) {
    const Axis& axis = arguments.axes[number];
    const u64 above = rest >> 32 ? rest / axis.size : u32(rest) / u32(axis.size), index = rest - above * axis.size;
    source += index * axis.source_bytes, target += index * axis.target_bytes, rest = above;
    if (number == ALONG) present = excess(arguments.length, index * WIDTH);
  }
  follow_previous_kernel();
  if (rest > 0) return;
  u32 elements[WIDTH];
#pragma unroll
  for (int element = 0; element < WIDTH; ++element)
    elements[element] = load_global_if<BYTES>(element < present, source + element * arguments.step_bytes);
  Words vector = {};
#pragma unroll
  for (int element = 0; element < WIDTH; ++element)
    vector.bits[element / PER_WORD] |= elements[element] << element % PER_WORD * 8 * BYTES;
  store_global_words(target, vector);
}
