// PTX: loads and stores. An element of up to 4 bytes travels in the low bits of a u32.
// All are volatile, so that none moves above a barrier or the wait for the previous kernel.
#pragma once
#include "types.cuh"

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return __cvta_generic_to_shared(shared_memory);
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_proxy_in_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Global memory.

// Zero where `wanted` is false.
template <int BYTES>
DEVICE u32 load_global_if(bool wanted, const char* address) {
  u32 bits = 0;
  if constexpr (BYTES == 1)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u8 %0, [%1]; }"
                 : "+r"(bits) : "l"(address), "r"(u32(wanted)) : "memory");
  else if constexpr (BYTES == 2)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(bits) : "l"(address), "r"(u32(wanted)) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
                 : "+r"(bits) : "l"(address), "r"(u32(wanted)) : "memory");
  return bits;
}

template <int BYTES>
DEVICE void store_global_if(bool wanted, char* address, u32 bits) {
  if constexpr (BYTES == 1)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u8 [%0], %1; }"
                 ::"l"(address), "r"(bits), "r"(u32(wanted)) : "memory");
  else if constexpr (BYTES == 2)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }"
                 ::"l"(address), "r"(bits), "r"(u32(wanted)) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }"
                 ::"l"(address), "r"(bits), "r"(u32(wanted)) : "memory");
}

DEVICE void store_global_pair_if(bool wanted, char* address, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2}; }"
               ::"l"(address), "f"(first), "f"(second), "r"(u32(wanted)) : "memory");
}

DEVICE void load_global_pair_if(bool wanted, const char* address, u32& first, u32& second) {
  first = second = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(first), "+r"(second) : "l"(address), "r"(u32(wanted)) : "memory");
}

DEVICE Words load_global_words_if(bool wanted, const char* address) {
  Words words = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words.bits[0]), "+r"(words.bits[1]), "+r"(words.bits[2]), "+r"(words.bits[3])
               : "l"(address), "r"(u32(wanted)) : "memory");
  return words;
}
DEVICE void store_global_words(char* address, const Words& words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(words.bits[0]), "r"(words.bits[1]), "r"(words.bits[2]), "r"(words.bits[3]) : "memory");
}

// These two pass by L1, for data that other blocks write or read.
DEVICE Quad load_from_l2(const Quad* address) {
  Quad quad;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.values[0]), "=f"(quad.values[1]), "=f"(quad.values[2]), "=f"(quad.values[3])
               : "l"(address) : "memory");
  return quad;
}
DEVICE void store_in_l2(Quad* address, const Quad& quad) {
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "f"(quad.values[0]), "f"(quad.values[1]), "f"(quad.values[2]), "f"(quad.values[3]) : "memory");
}

DEVICE void prefetch_to_l2(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Copies `present` bytes into shared memory, and zeros for the rest of BYTES.
// WHOLE_LINE also pulls the rest of the source's 128 bytes into L2.
template <int BYTES, bool WHOLE_LINE = false>
DEVICE void async_copy(u32 target, const char* source, u32 present) {
  if constexpr (BYTES == 16)  // Only this size can pass by L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present) : "memory");
  else if constexpr (WHOLE_LINE)
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                 ::"r"(target), "l"(source), "n"(BYTES), "r"(present) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(BYTES), "r"(present)
                 : "memory");
}
DEVICE void wait_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Shared memory.

template <int BYTES>
DEVICE u32 load_shared(u32 address) {
  u32 bits;
  if constexpr (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  else asm volatile("ld.shared.u32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}
DEVICE void load_shared_pair(u32 address, float& first, float& second) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(first), "=f"(second) : "r"(address) : "memory");
}
DEVICE Quad load_shared_quad(u32 address) {
  Quad quad;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.values[0]), "=f"(quad.values[1]), "=f"(quad.values[2]), "=f"(quad.values[3])
               : "r"(address) : "memory");
  return quad;
}

DEVICE Words load_shared_words(u32 address) {
  Words words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.bits[0]), "=r"(words.bits[1]), "=r"(words.bits[2]), "=r"(words.bits[3])
               : "r"(address) : "memory");
  return words;
}

DEVICE void store_shared(u32 address, u32 bits) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}
DEVICE void add_shared(u32 address, u32 value) {  // Atomically.
  asm volatile("red.shared.add.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}
DEVICE void store_shared_pair(u32 address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}
DEVICE void store_shared_quad(u32 address, const Quad& quad) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "f"(quad.values[0]), "f"(quad.values[1]), "f"(quad.values[2]), "f"(quad.values[3]) : "memory");
}
DEVICE void store_shared_words(u32 address, const Words& words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words.bits[0]), "r"(words.bits[1]), "r"(words.bits[2]), "r"(words.bits[3]) : "memory");
}

// A warp stores COUNT 8x8 matrices of 16-bit elements. Lane 8i + j gives the address of line j of matrix i.
template <bool TRANSPOSE, int COUNT>
DEVICE void store_matrices(u32 address, const u32 (&pairs)[COUNT]) {
  if constexpr (COUNT == 4 && TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else if constexpr (COUNT == 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]) : "memory");
}

template <bool TRANSPOSE, int COUNT>
DEVICE void load_matrices(u32 address, u32 (&pairs)[COUNT]) {
  if constexpr (COUNT == 4 && TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
  else if constexpr (COUNT == 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
  else if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(address) : "memory");
}

// Distributed shared memory.

DEVICE u32 remote_address(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

DEVICE void store_remote(u32 address, u32 rank, u32 bits) {
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(remote_address(address, rank)), "r"(bits) : "memory");
}

// Counts its bytes on the remote barrier when they land, so it needs no fence.
DEVICE void send_remote(u32 address, u32 rank, const Quad& quad, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(remote_address(address, rank)), "r"(remote_address(barrier, rank)),
               "f"(quad.values[0]), "f"(quad.values[1]), "f"(quad.values[2]), "f"(quad.values[3]) : "memory");
}
