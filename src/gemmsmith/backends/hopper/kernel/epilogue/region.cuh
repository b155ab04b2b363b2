// Where a slice or a chunk lies in the output, and in the tensors that have its shape.
#pragma once
#include "arguments.cuh"
#include "geometry.cuh"

// A corner, and how much of the output lies beyond it.
struct Region {
  u32 batch, row, column;
  int rows, columns;  // Zero or less when the corner is outside.

  DEVICE bool contains(int down, int right) const { return down < rows && right < columns; }
  DEVICE Region shifted(u32 down, u32 right) const {
    return {batch, row + down, column + right, rows - int(down), columns - int(right)};
  }
  // So that it can wait out the main loop in uniform registers, of which there are plenty.
  DEVICE Region uniform() const {
    return {warp_uniform(batch), warp_uniform(row), warp_uniform(column), int(warp_uniform(rows)),
            int(warp_uniform(columns))};
  }
  DEVICE Region chunk(u32 index) const { return shifted(Chunk::first_row(index), Chunk::first_column(index)); }
};

// The elements of a tensor that one thread's values of a chunk stand for.
template <int INDEX>
class ThreadElements {
  using Source = Matrix<INDEX>;

 public:
  DEVICE ThreadElements(const Arguments& arguments, const ThreadCoords& coords, const Region& chunk)
      : source_(arguments, chunk.batch), corner_(chunk.shifted(Chunk::row(coords, 0), Chunk::column(coords, 0))),
        first_(source_.at(corner_.row, corner_.column)) {}

  DEVICE bool inside(int value) const { return corner_.contains(down(value), right(value)); }
  DEVICE char* at(int value) const { return first_ + (source_.at(down(value), right(value)) - source_.at(0, 0)); }

 private:
  DEVICE static u32 down(int value) { return Chunk::row(ThreadCoords{}, value); }
  DEVICE static u32 right(int value) { return Chunk::column(ThreadCoords{}, value); }

  Source source_;
  Region corner_;
  char* first_;
};
