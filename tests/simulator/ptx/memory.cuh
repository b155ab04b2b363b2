#pragma once
#include "ptx/threads.cuh"

inline u32 shared_base() { return simulator::SHARED_BASE; }
inline void fence_async_proxy() {}
inline void fence_async_proxy_in_global() {}

namespace simulator {
inline void copy_global(void* target, const void* source, const void* global, size_t bytes, size_t alignment) {
  touch_global_memory();
  require(u64(global) % alignment == 0, "misaligned global access");
  require(forbidden_address - u64(global) >= bytes, "access to the forbidden address");
  std::memcpy(target, source, bytes);
}
}  // namespace simulator

template <int BYTES>
u32 load_global_if(bool wanted, const char* address) {
  u32 bits = 0;
  if (wanted) simulator::copy_global(&bits, address, address, BYTES, BYTES);
  return bits;
}
template <int BYTES>
void store_global_if(bool wanted, char* address, u32 bits) {
  if (wanted) simulator::copy_global(address, &bits, address, BYTES, BYTES);
}
inline void store_global_pair_if(bool wanted, char* address, float first, float second) {
  const float pair[] = {first, second};
  if (wanted) simulator::copy_global(address, pair, address, 8, 8);
}
inline void load_global_pair_if(bool wanted, const char* address, u32& first, u32& second) {
  u32 pair[2] = {};
  if (wanted) simulator::copy_global(pair, address, address, 8, 8);
  first = pair[0], second = pair[1];
}
inline Words load_global_words_if(bool wanted, const char* address) {
  Words words = {};
  if (wanted) simulator::copy_global(&words, address, address, 16, 16);
  return words;
}
inline void store_global_words(char* address, const Words& words) {
  simulator::copy_global(address, &words, address, 16, 16);
}
inline Quad load_from_l2(const Quad* address) { return simulator::touch_global_memory(), *address; }
inline void store_in_l2(Quad* address, const Quad& quad) { simulator::touch_global_memory(), *address = quad; }
inline void prefetch_to_l2(const char*) {}

template <int BYTES, bool = false>
void async_copy(u32 target, const char* source, u32 present) {
  char* place = simulator::shared(*simulator::current->block, target, BYTES, BYTES);
  std::array<char, BYTES> bytes = {};
  simulator::copy_global(bytes.data(), source, source, present, BYTES);
  std::memset(place, simulator::POISON, BYTES);
  simulator::current->copies.open.push_back([=] { std::memcpy(place, bytes.data(), BYTES); });
}
inline void wait_async_copies() {
  for (const simulator::Action& copy : std::exchange(simulator::current->copies.open, {})) copy();
}

template <int BYTES>
u32 load_shared(u32 address) { return simulator::shared_value<Conditional<BYTES == 2, u16, u32>>(address); }
inline void load_shared_pair(u32 address, float& first, float& second) {
  const auto pair = simulator::shared_value<std::array<float, 2>>(address);
  first = pair[0], second = pair[1];
}
inline Quad load_shared_quad(u32 address) { return simulator::shared_value<Quad>(address); }
inline Words load_shared_words(u32 address) { return simulator::shared_value<Words>(address); }
inline void store_shared(u32 address, u32 bits) { simulator::shared_value<u32>(address) = bits; }
inline void add_shared(u32 address, u32 value) { simulator::shared_value<u32>(address) += value; }
inline void store_shared_pair(u32 address, float first, float second) {
  simulator::shared_value<std::array<float, 2>>(address) = {first, second};
}
inline void store_shared_quad(u32 address, const Quad& quad) { simulator::shared_value<Quad>(address) = quad; }
inline void store_shared_words(u32 address, const Words& words) { simulator::shared_value<Words>(address) = words; }

namespace simulator {
// Calls `visit(half, element)` for the 16-bit elements that a thread holds of COUNT 8x8 matrices.
template <bool TRANSPOSE, int COUNT, class Visit>
void for_each_half(u32 address, Visit&& visit) {
  const u32 lane = thread_index() % WARP;
  u32* lines = current->block->lane_words + thread_index() - lane;
  lines[lane] = address;
  sync_warp();
  for (int half = 0; half < 2 * COUNT; ++half) {
    const u32 row = lane / 4, column = lane % 4 * 2 + half % 2;
    visit(half,
          shared_value<std::array<u16, 8>>(lines[half / 2 * 8 + (TRANSPOSE ? column : row)])[TRANSPOSE ? row : column]);
  }
  sync_warp();
}
}  // namespace simulator

template <bool TRANSPOSE, int COUNT>
void store_matrices(u32 address, const u32 (&pairs)[COUNT]) {
  simulator::for_each_half<TRANSPOSE, COUNT>(
      address, [&](int half, u16& element) { element = pairs[half / 2] >> half % 2 * 16; });
}

template <bool TRANSPOSE, int COUNT>
void load_matrices(u32 address, u32 (&pairs)[COUNT]) {
  std::fill_n(pairs, COUNT, 0);
  simulator::for_each_half<TRANSPOSE, COUNT>(
      address, [&](int half, u16 element) { pairs[half / 2] |= element << half % 2 * 16; });
}

inline void store_remote(u32 address, u32 rank, u32 bits) {
  simulator::shared_value<u32>(address, simulator::remote(rank)) = bits;
}

inline void send_remote(u32 address, u32 rank, const Quad& quad, u32 barrier) {
  simulator::Block& block = simulator::remote(rank);
  std::memset(&simulator::shared_value<Quad>(address, block), simulator::POISON, sizeof(Quad));
  simulator::in_flight.push_back([=, &block] {
    simulator::shared_value<Quad>(address, block) = quad;
    simulator::update_barrier(block, barrier, 0, -i64(sizeof(Quad)));
  });
}
