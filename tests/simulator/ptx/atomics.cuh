#pragma once
#include "machine.h"

inline u32 count_up(u32* counter, u32 period) {
  simulator::yield();  // Lets another block get in first.
  return std::exchange(*counter, *counter + 1 >= period ? 0 : *counter + 1);
}
inline u32 count_up_relaxed(u32* counter, u32 period) { return count_up(counter, period); }

// A counter that the previous kernel has raised stands for the dependency wait.
inline u32 load_acquire(const u32* counter) {
  if (*counter && !simulator::current->may_touch_memory)
    for (simulator::Thread& thread : simulator::current->block->cluster->threads) thread.may_touch_memory = true;
  return *counter;
}
inline void store_release(u32* counter, u32 value) { simulator::touch_global_memory(), *counter = value; }
inline void store_relaxed(u32* counter, u32 value) { store_release(counter, value); }

inline u32 load_acquire_from_system(const u32* flag) { return simulator::touch_global_memory(), *flag; }
inline void add_release_to_system(u32* counter, u32 value) {
  simulator::touch_global_memory(), *counter += value;
  simulator::run_copy_engines(false);
}

template <MemoryOrder ORDER>
void atomic_add(Quad* address, const Quad& quad) {
  simulator::touch_global_memory();
  for (int value = 0; value < 4; ++value) address->values[value] += quad.values[value];
}
