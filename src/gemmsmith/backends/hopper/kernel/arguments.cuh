// The kernel's one argument. `arguments.py` mirrors it field by field.
//
// Coordinates are the kernel's own: D[m, n] = sum over k of A[m, k] * B[n, k].
// A swapped plan has already exchanged the operands and transposed the epilogue's tensors.
#pragma once
#include "config.cuh"
#include "geometry.cuh"
#include "finish/head.cuh"
#include "ptx/tma.cuh"

// Places in `Arguments::tensors` and in `TRAITS`. A dual GEMM's second product has OPERAND_SECOND on DUAL_SIDE.
constexpr int OPERAND_A = 0, OPERAND_B = 1, OPERAND_SECOND = 2, FIRST_INPUT = 1 + PRODUCTS;
constexpr int FIRST_OUTPUT = FIRST_INPUT + INPUTS, TENSORS = FIRST_OUTPUT + OUTPUTS;

// The adapters' operands have the last two TRAITS. In their own arguments and in a stage, they take A's and B's places.
constexpr int TENSORS_AND_SCALES = sizeof(TRAITS) / sizeof(TensorTraits) - 2 * (ADAPTERS > 0);
constexpr int ADAPTER_A = TENSORS_AND_SCALES, ADAPTER_B = ADAPTER_A + 1;

DEVICE constexpr int place_of(int tensor) { return tensor < ADAPTER_A ? tensor : tensor - ADAPTER_A; }
DEVICE constexpr int side_of(int operand) { return operand == OPERAND_SECOND ? DUAL_SIDE : place_of(operand); }

// Scales come last: in the order of their operands, and then those of the quantised outputs.
DEVICE constexpr bool has_scales(int operand) { return operand < FIRST_INPUT && HAS_SCALES[side_of(operand)]; }
DEVICE constexpr bool stages_scales(int operand) {
  return has_scales(operand) && TRAITS[operand].access != Access::dequantized;
}
DEVICE constexpr bool is_quantized(int tensor) { return TRAITS[tensor].access == Access::quantized; }
DEVICE constexpr bool is_bundled(int tensor) { return is_quantized(tensor) || TRAITS[tensor].access == Access::heads; }
DEVICE constexpr bool reads_row_sums(int from = FIRST_INPUT) {
  return from < FIRST_OUTPUT && (TRAITS[from].partial == Partial::row_sum || reads_row_sums(from + 1));
}
constexpr bool READS_ROW_SUMS = reads_row_sums();
DEVICE constexpr int scales_of(int tensor) {
  return tensor == 0 ? TENSORS : scales_of(tensor - 1) + (has_scales(tensor - 1) || is_quantized(tensor - 1));
}
// Whether an operand's four-bit codes and their blocks run along its rows, and so across K.
DEVICE constexpr bool is_turned(int operand) { return is_packed(TRAITS[operand].type) && !TRAITS[operand].row_major; }
// NVFP4 is decoded this much too small, so that one multiplication takes any scale. The epilogue makes up for it.
constexpr bool SCALED_BY_E4M3 = stages_scales(OPERAND_A) && !is_turned(OPERAND_A) && TRAITS[TENSORS].type == Type::e4m3;
constexpr float GAIN = SCALED_BY_E4M3 ? 256.0f : 1.0f;
static_assert(GAIN == 1.0f || ADAPTERS == 0);

// A matrix in memory. Strides count elements.
struct View {
  char* data;
  i64 row_stride, column_stride;
};

// A batch of matrices. Any number of batch dimensions, broadcast or not, merges into the one
// third coordinate of the tensor map: a matrix's offset in `layer_stride`s.
struct Tensor {
  View first;
  i64 layer_stride;
  i64 layers_per_index[BATCH_RANK];
};

// The table of a list. Groups take turns, the deepest first so that the last wave is short.
struct ListEntry {
  u32 group, first_tile;  // Of the turn with this entry's number.
  u32 m, n, k;            // The rest is of the group with this entry's number.
  View views[TENSORS_AND_SCALES];
};
DEVICE const ListEntry* list_entries(const TileGrid& grid) { return reinterpret_cast<const ListEntry*>(grid.groups); }

// `ir/exchange.py` says what these hold.
struct ExchangeArguments {
  u32* signals;
  char *outbox, *inbox;
  u64 slot_bytes, timeout_ns;
  u32 pieces, chunks;
  u32 inputs_arrive;  // Whether a piece brings inputs of the epilogue, as it does the scales of whole rows.
};

// What every launch reads comes first, in as few lines of the constant cache as can be.
struct Arguments {
  u32 prefetch_steps;  // K steps to pull into L2 while the previous kernel still runs.
  u32 batch_sizes[BATCH_RANK];
  TileGrid grid;
  Quad* partials;
  u32* counters;         // Zero at launch, and zero again at the end.
  const char* sources;   // For each line of a gathered operand, the line that it comes from, in int32.
  TensorMap* map_slots;  // For a list.
  Tensor tensors[TENSORS_AND_SCALES];
  float scalars[larger(SCALARS, 1)];  // The last is the epsilon of any heads.
  u32 partial_count;                  // Of the sums that an input has for each row,
  float partial_divisor;              // and what their total is divided by.
  HeadArguments heads;
  ExchangeArguments exchange;
  TensorMap maps[TENSORS + FIRST_INPUT];  // The later ones are for each operand's last box, which has fewer lines.

  // For the first segment's, which alone say how the tiles are dealt.
  DEVICE const Arguments& of_segment(u32 segment) const { return SEGMENTS > 1 ? this[segment] : *this; }
  DEVICE const Arguments& of_adapter(u32 adapter) const { return this[SEGMENTS + adapter]; }
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "arguments.py disagrees");

struct SegmentArguments { Arguments of_each[SEGMENTS + ADAPTERS]; };

// One matrix of a tensor's batch.
template <int INDEX, Type STORED = TRAITS[INDEX].type>
class Matrix {
 public:
  static constexpr Type TYPE = STORED;
  static constexpr Access ACCESS = TRAITS[INDEX].access;
  static constexpr bool ROW_MAJOR = TRAITS[INDEX].row_major;
  static constexpr int ELEMENT_BYTES = bytes_of(TYPE), VECTOR_BYTES = TRAITS[INDEX].vector_bytes;
  static constexpr int SPAN = TRAITS[INDEX].span;
  static constexpr bool STAGED = ACCESS == Access::tma || ACCESS == Access::threads;

  DEVICE Matrix(const Arguments& arguments, u32 batch)
      : tensor_(&arguments.tensors[place_of(INDEX)]),
        view_(LISTED ? &list_entries(arguments.grid)[batch].views[place_of(INDEX)] : &tensor_->first), layer_(0) {
    if constexpr (LISTED) return;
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

  // A clipped tensor's map has a layer for each line: the FAR_LINE lines before it. In the layer that ends
  // with the group, TMA itself reads zeros and writes nothing past that end. The fourth coordinate steps
  // FAR_LINE lines back, modulo 2^64. A map that simply started there would fault, for TMA touches its
  // start when it fills.
  DEVICE Box box(u32 line, u32 position, u32 lines_left) const {
    if constexpr (!TRAITS[INDEX].clipped) return {position, line, u32(layer_)};
    const u32 lines = smaller(lines_left, FAR_LINE);
    return {position, FAR_LINE - lines, line + lines};
  }

  DEVICE char* at(u32 row, u32 column) const { return along(line(row, column), position(row, column)); }
  DEVICE char* along(u32 line, u32 position) const {
    return view_->data + (layer_ * tensor_->layer_stride + line * line_stride() + position * step()) * ELEMENT_BYTES;
  }

  DEVICE i64 line_bytes() const { return line_stride() * ELEMENT_BYTES; }

  // Elements between neighbours on a line.
  DEVICE i64 step() const {
    if constexpr (VECTOR_BYTES > ELEMENT_BYTES) return 1;
    return ROW_MAJOR ? view_->column_stride : view_->row_stride;
  }

 private:
  DEVICE i64 line_stride() const { return ROW_MAJOR ? view_->row_stride : view_->column_stride; }

  const Tensor* tensor_;
  const View* view_;
  i64 layer_;
};
