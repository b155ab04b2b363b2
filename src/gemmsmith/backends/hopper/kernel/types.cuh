// The vocabulary of the kernel and of its generated configuration. Plain C++ with no headers.
#pragma once

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#else
#define DEVICE inline
#endif

// Before CUDA 13, the assembler serialises wgmmas whose accumulators start out undefined.
#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ < 13
constexpr bool NEEDS_DEFINED_ACCUM = true;
#else
constexpr bool NEEDS_DEFINED_ACCUM = false;
#endif

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32, WARPGROUP = 128;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr u32 E8M0_ONE = 127, E8M0_NAN = 255;

// An element of e2m1 or uint4 is a byte of two. The last two are as in `formats/table.py`.
enum class Type { bf16, fp16, fp32, boolean, e4m3, e5m2, e2m1, e8m0, uint4, int8, scale_and_zero, wide_scale_and_zero };
enum class Partial { none, sum, amax, logsumexp, row_sum };  // The last is one that the next epilogue finishes.
enum class MainLoopKind { plain, fp8, int8, mixed_input, split, tf32, ieee };  // The last three are fp32's.
enum class Pipeline { cooperative, pingpong, unspecialized };
enum class ReductionKind { none, atomic, buffers, counted, last_arrival, serial, cluster, local, linear, tree };
enum class Grouping { none, rows, columns, depth, list };  // Which dimension offsets cut, or a table of products.
enum class ExchangeKind { none, gather, scatter };         // As in `ir/exchange.py`.
enum class MapUpdate { shared, global };
enum class MemoryOrder { relaxed, release, acquire, acq_rel };

// How a tensor travels between global memory and the block.
enum class Access {
  tma,          // By the copy engine, through shared memory.
  threads,      // Operands and outputs: by a warpgroup, through shared memory.
  gathered,     // Operands: by a warpgroup, which looks up each line in an index.
  dequantized,  // Operands: by a warpgroup, which turns codes into values.
  quantized,    // Outputs: by a warpgroup, which turns values into codes.
  heads,        // Outputs: by a warpgroup, which normalises and rotates each head.
  scales,       // With the codes that they belong to.
  direct,       // Epilogue inputs and outputs: each thread moves its own elements.
  per_row,      // Epilogue inputs and partial reductions that hold one value for each row,
  per_column,   // or for each column.
};

// What is known of a tensor at compile time. A "line" is a row if `row_major`, else a column.
struct TensorTraits {
  Type type;
  bool row_major;
  Access access;
  int vector_bytes;  // The widest aligned access along a line. One element if lines are not contiguous.
  int span;          // Bytes of a line in one swizzled panel of shared memory. For scales, the rows that share one.
  Partial partial;
  bool clipped;     // TMA must stop at the last line of a group.
  bool per_group;   // An input that the rows past the last group do not have.
  Type code;        // What a dequantised operand or a quantised output is in memory.
  int block_depth;  // For scales, the columns that share one.
};

// What is done to each head of an output: any norm, and then any rotation of its first `width` columns.
struct HeadForm {
  int size, width, signs[2];
  bool normalizes, has_gain, interleaved, half_tables;
  Type gain_type, table_type;
};

struct alignas(64) TensorMap { u64 opaque[16]; };
struct alignas(16) Quad { float values[4]; };
struct alignas(16) Words { u32 bits[4]; };

DEVICE constexpr bool is_packed(Type type) { return type == Type::e2m1 || type == Type::uint4; }
DEVICE constexpr bool has_zero(Type type) { return type >= Type::scale_and_zero; }
DEVICE constexpr int bytes_of(Type type) {
  if (has_zero(type)) return type == Type::scale_and_zero ? 4 : 8;
  return type == Type::fp32 ? 4 : type <= Type::fp16 ? 2 : 1;
}
DEVICE constexpr u32 ceil_div(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }
DEVICE constexpr u32 round_up(u32 value, u32 multiple) { return ceil_div(value, multiple) * multiple; }
DEVICE constexpr u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
DEVICE constexpr u32 larger(u32 a, u32 b) { return a > b ? a : b; }
DEVICE constexpr u32 excess(u32 a, u32 b) { return a > b ? a - b : 0; }
DEVICE constexpr u32 common_divisor(u32 a, u32 b) { return b == 0 ? a : common_divisor(b, a % b); }
DEVICE constexpr u32 funnel_right(u32 low, u32 high, u32 bits) { return (u64(high) << 32 | low) >> bits; }
DEVICE constexpr u32 rotate_left(u32 word, u32 bits) { return word << bits % 32 | word >> (32 - bits) % 32; }

// Calls `body.operator()<i>()` for each i in [BEGIN, END), so that i can select a type.
template <int BEGIN, int END, class Body>
DEVICE constexpr void for_each_index(Body&& body) {
  if constexpr (BEGIN < END) {
    body.template operator()<BEGIN>();
    for_each_index<BEGIN + 1, END>(body);
  }
}

template <bool CONDITION, class Then, class Else> struct Choice { using Result = Then; };
template <class Then, class Else> struct Choice<false, Then, Else> { using Result = Else; };
template <bool CONDITION, class Then, class Else> using Conditional = typename Choice<CONDITION, Then, Else>::Result;
