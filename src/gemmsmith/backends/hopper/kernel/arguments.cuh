// The kernel's one argument. `arguments.py` mirrors it field by field.
//
// Coordinates are the kernel's own: D[m, n] = sum over k of A[m, k] * B[n, k].
// A swapped plan has already exchanged the operands and transposed the epilogue's tensors.
#pragma once
#include "config.cuh"
#include "geometry.cuh"

// Places in `Arguments::tensors` and in `TRAITS`. A second product takes the twin in place of operand TWIN_OF.
constexpr int OPERAND_A = 0, OPERAND_B = 1, OPERAND_TWIN = 2, FIRST_INPUT = 1 + PRODUCTS;
constexpr int FIRST_OUTPUT = FIRST_INPUT + INPUTS, TENSORS = FIRST_OUTPUT + OUTPUTS;

// A batch of matrices. Strides count elements. Any number of batch dimensions, broadcast or not,
// folds into the one third coordinate of the tensor map: a matrix's offset in `layer_stride`s.
struct Tensor {
  TensorMap map;
  char* data;
  i64 row_stride, column_stride, layer_stride;
  i64 layers_per_index[BATCH_RANK];
};

struct Arguments {
  Tensor tensors[TENSORS];
  Quad* partial_sums;
  u32* counters;  // Zero at launch, and zero again at the end.
  WorkGrid grid;
  u32 m, n, k;
  u32 prefetch_steps;  // K steps to pull into L2 while the previous kernel still runs.
  u32 batch_sizes[BATCH_RANK];
  float scalars[larger(SCALARS, 1)];
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "arguments.py disagrees");

// One matrix of a tensor's batch.
template <int INDEX>
class Matrix {
 public:
  static constexpr Type TYPE = TRAITS[INDEX].type;
  static constexpr Access ACCESS = TRAITS[INDEX].access;
  static constexpr bool ROW_MAJOR = TRAITS[INDEX].row_major;
  static constexpr int ELEMENT_BYTES = bytes_of(TYPE), VECTOR_BYTES = TRAITS[INDEX].vector_bytes;
  static constexpr int SPAN = TRAITS[INDEX].span;
  static constexpr bool STAGED = ACCESS == Access::tma || ACCESS == Access::threads;

  DEVICE Matrix(const Arguments& arguments, u32 batch) : tensor_(&arguments.tensors[INDEX]), layer_(0) {
#pragma unroll
    for (int dimension = BATCH_RANK - 1; dimension > 0; --dimension) {
      layer_ += batch % arguments.batch_sizes[dimension] * tensor_->layers_per_index[dimension];
      batch /= arguments.batch_sizes[dimension];
    }
    layer_ += batch * tensor_->layers_per_index[0];
  }

  // Rows and columns as lines and positions along a line. Each is its own inverse.
  DEVICE static constexpr u32 line(u32 row, u32 column) { return ROW_MAJOR ? row : column; }
  DEVICE static constexpr u32 position(u32 row, u32 column) { return ROW_MAJOR ? column : row; }

  DEVICE const TensorMap& map() const { return tensor_->map; }
  DEVICE u32 layer() const { return layer_; }

  DEVICE char* at(u32 row, u32 column) const { return along(line(row, column), position(row, column)); }
  DEVICE char* along(u32 line, u32 position) const {
    const i64 line_stride = ROW_MAJOR ? tensor_->row_stride : tensor_->column_stride;
    return tensor_->data + (layer_ * tensor_->layer_stride + line * line_stride + position * step()) * ELEMENT_BYTES;
  }

  // Elements between neighbours on a line.
  DEVICE i64 step() const {
    if constexpr (VECTOR_BYTES > ELEMENT_BYTES) return 1;
    return ROW_MAJOR ? tensor_->column_stride : tensor_->row_stride;
  }

 private:
  const Tensor* tensor_;
  i64 layer_;
};
