#pragma once
#include "config.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

template <int SPAN, int PANEL_STRIDE>
u64 wgmma_descriptor(u32 address) { return address | u64(SPAN) << 32 | u64(PANEL_STRIDE) << 40; }
inline u64 advance_descriptor(u64 descriptor, u32 bytes, u32 times = 1) { return descriptor + bytes * times; }

namespace simulator {
constexpr Type B_TYPE = MAIN_LOOP == MainLoopKind::split ? Type::bf16 : TRAITS[1].type;
constexpr int DEPTH = 32 / bytes_of(B_TYPE);
using Row = std::array<float, DEPTH>;

// An fp32 operand is TF32, whose last bits are ignored.
template <Type TYPE>
float operand_value(u32 bits) { return decode<TYPE>(TYPE == Type::fp32 ? bits & ~0x1FFFu : bits); }

// The tensor cores truncate their sums.
inline float toward_zero(double sum) {
  const float nearest = sum;
  return std::isfinite(nearest) && std::fabs(nearest) > std::fabs(sum) ? std::nextafter(nearest, 0.0f) : nearest;
}

// The elements along K of one row of an operand.
template <bool TRANSPOSED, Type TYPE>
Row operand_row(u64 descriptor, u32 row) {
  constexpr u32 BYTES = bytes_of(TYPE);
  const u32 start = descriptor, span = descriptor >> 32 & 0xFF, panel_stride = descriptor >> 40;
  Row values;
  for (u32 k = 0; k < DEPTH; ++k) {
    const u32 offset = TRANSPOSED ? 2 * row / span * panel_stride + k * span + 2 * row % span : row * span + BYTES * k;
    using Bits = Conditional<BYTES == 4, u32, Conditional<BYTES == 2, u16, unsigned char>>;
    values[k] = operand_value<TYPE>(shared_value<Bits>(swizzled(start + offset, span)));
  }
  return values;
}

// `rows()` gives the thread's two rows of the first operand.
template <bool TRANSPOSE_B, int COLUMNS, class Registers, class Rows>
void issue(Registers&& registers, Rows own_rows, u64 b, bool keep_accum) {
  std::array<decltype(&registers(0)), COLUMNS / 2> accum;
  for (int index = 0; index < COLUMNS / 2; ++index) accum[index] = &registers(index);
  current->wgmmas.open.push_back([=] {
    const std::array<Row, 2> rows = own_rows();
    for (u32 index = 0; index < COLUMNS / 4; ++index) {
      const u32 number = index / 2 * 8 + thread_index() % 4 * 2 + index % 2;
      const Row column = operand_row<TRANSPOSE_B, B_TYPE>(b, number);
      for (int lower = 0; lower < 2; ++lower) {
        auto& total = *accum[index / 2 * 4 + lower * 2 + index % 2];
        double products = 0;
        for (int k = 0; k < DEPTH; ++k) products += double(rows[lower][k]) * column[k];
        const double sum = products + (keep_accum ? total : 0);
        total = MAIN_LOOP == MainLoopKind::split ? toward_zero(sum) : sum;
      }
    }
  });
}

template <int COLUMNS, class Registers>
void issue_from_registers(Registers&& registers, const Words& a, u64 b, bool keep_accum) {
  std::array<Row, 2> rows;
  for (int index = 0; index < 4; ++index)
    exchange_in_warp(a.bits[index], [&](const u32* words) {
      constexpr int PER_WORD = DEPTH / 8, BITS = 32 / PER_WORD;
      for (int k = 0; k < DEPTH / 2; ++k) {
        const u32 word = words[thread_index() % WARP / 4 * 4 + k / PER_WORD];
        rows[index % 2][index / 2 * DEPTH / 2 + k] =
            operand_value<BITS == 8 ? Type::e4m3 : B_TYPE>(word >> k % PER_WORD * BITS & (1ull << BITS) - 1);
      }
      return 0;
    });
  issue<false, COLUMNS>(registers, [=] { return rows; }, b, keep_accum);
}
}  // namespace simulator

template <bool TRANSPOSE_A, bool TRANSPOSE_B, class Registers>
void wgmma(Registers&& registers, u64 a, u64 b, bool keep_accum) {
  const u32 row = thread_index() % WARPGROUP / WARP * 16 + thread_index() % WARP / 4;
  const auto read = simulator::operand_row<TRANSPOSE_A, TRAITS[bytes_of(TRAITS[1].type) == 2].type>;  // 16 bits have one type.
  simulator::issue<TRANSPOSE_B, WARP_N>(registers, [=] { return std::array{read(a, row), read(a, row + 8)}; }, b,
                                        keep_accum);
}

template <class Registers>
void wgmma_k_major(Registers&& registers, u64 a, u64 b, bool keep_accum) {
  wgmma<false, false>(registers, a, b, keep_accum);
}

template <class Registers>
void wgmma_int8(Registers&& registers, u64 a, u64 b) {
  wgmma<false, false>(registers, a, b, true);
}

template <class Registers>
void wgmma_from_registers(Registers&& registers, const Words& a, u64 b, bool keep_accum) {
  simulator::issue_from_registers<WARP_N>(registers, a, b, keep_accum);
}
template <class Registers>
void narrow_wgmma_from_registers(Registers&& registers, const Words& a, u64 b, bool keep_accum) {
  simulator::issue_from_registers<8>(registers, a, b, keep_accum);
}

inline void wgmma_fence() { sync_warp(); }
inline void wgmma_commit() { simulator::current->wgmmas.commit(); }

template <int PENDING>
void wgmma_wait() {
  simulator::current->wgmmas.finish_all_but(PENDING);
  sync_warp();
}

