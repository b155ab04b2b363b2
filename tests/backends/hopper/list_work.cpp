// Lists a worker's units, and their tree nodes, for test_work.py.
#include "work.cuh"

template <class Work>
static int list(const WorkGrid& grid, u32 worker, u32 split_in_cluster, u32* rows) {
  int count = 0;
  Unit unit;
  for (Work work(grid, worker, split_in_cluster); work.next(unit); ++count, rows += 9) {
    __builtin_memcpy(rows, &unit, 8 * sizeof(u32));
    rows[8] = unit.deferred;
  }
  return count;
}

extern "C" int units(int kind, const WorkGrid* grid, u32 worker, u32 split_in_cluster, u32* rows) {
  constexpr decltype(&list<StreamWork>) KINDS[] = {list<TileWork<DenseTiles>>, list<SplitWork<DenseTiles, 1, 1>>,
                                                   list<SplitWork<DenseTiles, 3, 1>>, list<SplitWork<DenseTiles, 1, 3>>,
                                                   list<StreamWork>};
  return KINDS[kind](*grid, worker, split_in_cluster, rows);
}

extern "C" u32 slot(bool stream, u32 place, u32 index, u32 count) {
  return (stream ? StreamWork::slot : SplitWork<DenseTiles, 1, 1>::slot)({place, index, count}, index);
}

extern "C" void tree_node(u32 place, u32 index, u32 count, u32 leaves, TreeNode* node) {
  *node = TreeNode({place, index, count}, leaves);
}
