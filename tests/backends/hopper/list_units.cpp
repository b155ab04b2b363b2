// Lists a worker's units, and their tree nodes, for test_scheduler.py.
#include "scheduler.cuh"

using Streams = StreamKScheduler<DenseTiles>;

template <class Scheduler>
static int list(const TileGrid& grid, u32 worker, u32 split_in_cluster, u32* rows) {
  int count = 0;
  Unit unit;
  for (Scheduler scheduler(grid, worker, split_in_cluster); scheduler.next(unit); ++count, rows += 9) {
    __builtin_memcpy(rows, &unit, 8 * sizeof(u32));
    rows[8] = unit.deferred;
  }
  return count;
}

extern "C" int units(int kind, const TileGrid* grid, u32 worker, u32 split_in_cluster, u32* rows) {
  constexpr decltype(&list<Streams>) KINDS[] = {
      list<TileScheduler<DenseTiles>>, list<SplitKScheduler<DenseTiles, 1, 1>>, list<SplitKScheduler<DenseTiles, 3, 1>>,
      list<SplitKScheduler<DenseTiles, 1, 3>>, list<Streams>};
  return KINDS[kind](*grid, worker, split_in_cluster, rows);
}

extern "C" u32 slot(bool stream, u32 lock, u32 index, u32 count) {
  return (stream ? Streams::slot : SplitKScheduler<DenseTiles, 1, 1>::slot)({lock, index, count}, index);
}

extern "C" void tree_node(u32 lock, u32 index, u32 count, u32 leaves, TreeNode* node) {
  *node = TreeNode({lock, index, count}, leaves);
}
