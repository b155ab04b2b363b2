// PTX: a warp's matrix instruction, for fp64, which wgmma lacks.
#pragma once
#include "types.cuh"

constexpr int MMA_N = 8, MMA_K = 8;

// sums += a * b, for 16 rows. The sums and `a` lie as wgmma's do in TF32. Lane 4n + k holds b's (k, n) and (k + 4, n).
DEVICE void mma_fp64(double (&sums)[4], const double (&a)[4], const double (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}
