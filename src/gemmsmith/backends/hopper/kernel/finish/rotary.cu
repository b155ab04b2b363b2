// Finishes contiguous heads that no epilogue has.
#include "finish/head.cuh"

// `finishing.py` mirrors it.
struct Arguments {
  const char* values;
  char* target;
  HeadArguments heads;
  u32 total, per_token;  // Both count heads.
  float epsilon;
};

using Part = HeadPart<TYPE>;

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u32 number = block_index() * (THREADS / Part::TEAM) + thread_index() / Part::TEAM;
  const u32 lane = thread_index() % Part::TEAM;
  follow_previous_kernel();
  const Part part(arguments.heads, number < arguments.total, number / arguments.per_token,
                  number % arguments.per_token, lane);
  const char* line = arguments.values + u64(number) * Part::SIZE * bytes_of(TYPE);
  const Run<TYPE> runs[] = {Run<TYPE>::load(part.is_present(), line, Part::column(lane, 0)),
                            Run<TYPE>::load(part.is_present(), line, Part::column(lane, 1))};
  part.finish(arguments.heads, arguments.epsilon, arguments.target, lane, runs);
}
