// The words through which a kernel and the copy engines tell each other of a piece. `ir/exchange.py` lays them out.
#pragma once
#include "arguments.cuh"
#include "ptx/atomics.cuh"
#include "ptx/barriers.cuh"

class Signals {
 public:
  DEVICE explicit Signals(const Arguments& arguments) : grid_(arguments.grid), exchange_(arguments.exchange) {}

  DEVICE u32 turn_of(u32 piece) const {
    return piece - grid_.first_batch + (piece < grid_.first_batch ? exchange_.pieces : 0);
  }

  // Orders the copy of that turn's piece before this thread's reads. If a rank has died, it ends the kernel instead.
  DEVICE void await_flag(u32 turn) const {
    spin_for(exchange_.timeout_ns, [&] { return load_acquire_from_system(exchange_.signals + turn) != 0; });
  }

  // Orders the stores that this thread has made or seen before the copy that waits for the count.
  DEVICE void count(u32 turn, u32 squares) const {
    add_release_to_system(exchange_.signals + exchange_.pieces + turn, squares);
  }

  DEVICE u32* tickets() const { return exchange_.signals + 2 * exchange_.pieces; }

 private:
  const TileGrid& grid_;
  const ExchangeArguments& exchange_;
};
