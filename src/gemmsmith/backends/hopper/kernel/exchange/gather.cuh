// An all-gather: each thread that loads from another rank's piece first waits for its flag.
#pragma once
#include "exchange/signals.cuh"

// It is approached as a unit is found, when global memory may still be another kernel's, and passed before a load.
class Gate {
 public:
  DEVICE void approach(const Arguments& arguments, const Unit& unit) {
    if constexpr (!GATHERS) return;
    const u32 turn = Signals(arguments).turn_of(unit.batch);
    if (turn >= arguments.exchange.chunks && turn != state_ / 2) state_ = 2 * turn + 1;
  }

  DEVICE void pass(const Arguments& arguments) {
    if (!GATHERS || state_ % 2 == 0) return;
    Signals(arguments).await_flag(state_-- / 2);
    fence_async_proxy_in_global();  // Orders the flag before TMA's reads too.
  }

 private:
  u32 state_ = 0;  // Twice the last foreign turn, and one more while it is closed. A producer has few registers.
};

// For a consumer, which loads the epilogue's inputs before any stage has come.
DEVICE void await_inputs(const Arguments& arguments, const Unit& unit) {
  if (!arguments.exchange.inputs_arrive) return;
  Gate gate;
  gate.approach(arguments, unit);
  gate.pass(arguments);
  sync_warp();
}
