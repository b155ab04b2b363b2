// The first of two launches that sort many choices: a block counts those of each group in one span.
#include "routing/sorting.cuh"

KERNEL(THREADS, 1) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const u32 span = block_index(), groups = arguments.experts + 1;
  const auto count = [](u32 group) { return shared_base() + 4 * group; };
  for (u32 group = thread_index(); group < groups; group += THREADS) store_shared(count(group), 0);
  follow_previous_kernel();
  sync_block();  // Orders the zeros before the additions,
  for_each_choice(arguments, span, [&](u32, u32 expert) {
    if (expert != NONE) add_shared(count(expert), 1);
  });
  sync_block();  // and those before the reads.
  for (u32 group = thread_index(); group < groups; group += THREADS)
    store_global_if<4>(true, arguments.histograms + 4 * (span * groups + group), load_shared<4>(count(group)));
}
