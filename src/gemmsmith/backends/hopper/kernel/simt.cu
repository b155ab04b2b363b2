// Products too small or too thin to fill a tensor-core tile, by plain multiply-adds straight from global memory.
//
// The bits of a thread's index are dealt among the batch, M, N and K, so a block takes many small products or a part of
// one long sum. A thread holds ROWS by COLUMNS sums, and its neighbours on an axis hold the rows or columns between.
#include "config.cuh"
#include "epilogue/functions.cuh"
#include "ptx/atomics.cuh"
#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

// What `evaluate` expects. A chunk is one of a thread's rows.
constexpr int CHUNK_VALUES = COLUMNS;
constexpr float GAIN = 1.0f;
struct Chunk { float values[CHUNK_VALUES]; };
using AccumChunk = Chunk;
#include "expression.cuh"

constexpr int FIRST_INPUT = 2, FIRST_OUTPUT = FIRST_INPUT + INPUTS, TENSORS = FIRST_OUTPUT + OUTPUTS;

struct Axis {
  u32 size, tiles;
  u32 first_bit, bits;    // Of the thread's index.
  u32 reciprocal, shift;  // Of `tiles`, for dividing by it in two instructions.

  DEVICE u32 lanes() const { return 1 << bits; }
  DEVICE u32 lane() const { return thread_index() >> first_bit & lanes() - 1; }
  // Takes this axis's tile from an index under 2^31, and leaves the rest.
  DEVICE u32 take_tile(u32& index) const {
    const u32 whole = index;
    index = u64(index) * reciprocal >> shift;
    return whole - index * tiles;
  }
  // The first of a thread's `count` places in a tile.
  DEVICE u32 first(u32 tile, u32 count) const { return (tile * count << bits) + lane(); }
};

// Strides count bytes. B is [N, K].
struct Tensor {
  char* data;
  i64 row_stride, column_stride, batch_strides[BATCH_RANK];
};

// `simt.py` mirrors it.
struct Arguments {
  Axis batch, m, n, k;  // The tiles of K are its splits,
  u32 split_depth;      // each this long.
  u32 batch_sizes[BATCH_RANK];
  float scalars[larger(SCALARS, 1)];
  char* partials;
  u32* counters;  // Zero at launch, and zero again at the end.
  Tensor tensors[TENSORS];
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "simt.py disagrees");

// In fp64, products of fp32 are exact, and the result is rounded once.
using Sum = Conditional<SUM_BYTES == 8, double, float>;

// A sum travels as words.
struct SumWords {
  static constexpr int COUNT = SUM_BYTES / 4;
  u32 bits[COUNT];
};

template <class Put>
DEVICE void put_sum(Sum sum, Put&& put) {
#pragma unroll
  for (int word = 0; word < SumWords::COUNT; ++word) put(word, __builtin_bit_cast(SumWords, sum).bits[word]);
}

template <class Get>
DEVICE Sum get_sum(Get&& get) {
  SumWords words;
#pragma unroll
  for (int word = 0; word < SumWords::COUNT; ++word) words.bits[word] = get(word);
  return __builtin_bit_cast(Sum, words);
}

struct Sums {
  Sum rows[ROWS][COLUMNS];

  template <class Visit>
  DEVICE void for_each(Visit&& visit) {
#pragma unroll
    for (int index = 0; index < ROWS * COLUMNS; ++index) visit(index, rows[index / COLUMNS][index % COLUMNS]);
  }
};

// A thread's share of the result. Past an edge it reads the last row or product again, and stores nothing.
struct Share {
  u32 tile, split, batch, row, column;

  DEVICE explicit Share(const Arguments& arguments) {
    u32 index = block_index();
    split = arguments.k.take_tile(index), tile = index;
    row = arguments.m.first(arguments.m.take_tile(index), ROWS);
    column = arguments.n.first(arguments.n.take_tile(index), COLUMNS);
    batch = arguments.batch.first(index, 1);
  }

  DEVICE char* matrix(const Arguments& arguments, int index) const {
    const Tensor& tensor = arguments.tensors[index];
    char* start = tensor.data;
    u32 rest = smaller(batch, arguments.batch.size - 1);
#pragma unroll
    for (int dimension = BATCH_RANK - 1; dimension > 0; rest /= arguments.batch_sizes[dimension--])
      start += rest % arguments.batch_sizes[dimension] * tensor.batch_strides[dimension];
    return start + rest * tensor.batch_strides[0];
  }
};

// A thread's COUNT rows of one operand, and a run of values along each.
template <int INDEX, int COUNT>
class OperandRows {
 public:
  DEVICE OperandRows(const Arguments& arguments, const Share& share, const Axis& axis, u32 first_row, u32 first_k) {
    const Tensor& tensor = arguments.tensors[INDEX];
    const char* start = share.matrix(arguments, INDEX) + first_k * tensor.column_stride;
    step_ = tensor.column_stride << arguments.k.bits;
#pragma unroll
    for (int row = 0; row < COUNT; ++row)
      next_[row] = start + smaller(first_row + row * axis.lanes(), axis.size - 1) * tensor.row_stride;
  }

  DEVICE void load(int place, bool is_inside) {
#pragma unroll
    for (int row = 0; row < COUNT; ++row) {
      bits_[row][place] = load_global_if<bytes_of(TYPES[INDEX])>(is_inside, next_[row]);
      next_[row] += step_;
    }
  }

  DEVICE Sum operator()(int row, int place) const { return decode<TYPES[INDEX]>(bits_[row][place]); }

 private:
  const char* next_[COUNT];
  i64 step_;
  u32 bits_[COUNT][RUN];
};

// A run's loads are all in flight together. In fp32 its products are summed apart, which errs less than one long chain.
DEVICE Sums multiply(const Arguments& arguments, const Share& share) {
  const u32 begin = share.split * arguments.split_depth + arguments.k.lane();
  const u32 end = smaller(arguments.k.size, (share.split + 1) * arguments.split_depth);
  OperandRows<0, ROWS> a(arguments, share, arguments.m, share.row, begin);
  OperandRows<1, COLUMNS> b(arguments, share, arguments.n, share.column, begin);
  Sums sums = {};
  const auto add_run = [&](int length) {
#pragma unroll
    for (int place = 0; place < RUN; ++place) a.load(place, place < length), b.load(place, place < length);
    sums.for_each([&](int index, Sum& sum) {
      Sum run = SUM_BYTES == 8 ? sum : 0;
#pragma unroll
      for (int place = 0; place < RUN; ++place) run = fma(a(index / COLUMNS, place), b(index % COLUMNS, place), run);
      sum = SUM_BYTES == 8 ? run : sum + run;
    });
  };
  int left = (excess(end, begin) + arguments.k.lanes() - 1) >> arguments.k.bits;
  follow_previous_kernel();
#pragma unroll 1
  for (; left >= RUN; left -= RUN) add_run(RUN);
  if (left > 0) add_run(left);
  return sums;
}

// Gives each thread the totals of all that differ from it only in their place along K.
DEVICE void add_lanes(Sums& sums, const Axis& k) {
  const auto slot = [](int index, int word, u32 thread) {
    return shared_base() + 4 * ((index * SumWords::COUNT + word) * THREADS + thread);
  };
#pragma unroll 1
  for (u32 bit = 1 << k.first_bit; bit < k.lanes() << k.first_bit; bit *= 2) {
    if (bit < WARP) {
      sums.for_each([&](int, Sum& sum) {
        const SumWords own = __builtin_bit_cast(SumWords, sum);
        sum += get_sum([&](int word) { return from_lane(own.bits[word], thread_index() ^ bit); });
      });
      continue;
    }
    sums.for_each([&](int index, Sum& sum) {
      put_sum(sum, [&](int word, u32 bits) { store_shared(slot(index, word, thread_index()), bits); });
    });
    sync_block();  // Orders the stores before the partner's reads,
    sums.for_each([&](int index, Sum& sum) {
      sum += get_sum([&](int word) { return load_shared<4>(slot(index, word, thread_index() ^ bit)); });
    });
    sync_block();  // and those before the next stores.
  }
}

// Each split leaves its sums, and the last to arrive adds them all in a fixed order. Says whether this is that one.
DEVICE bool add_splits(Sums& sums, const Arguments& arguments, const Share& share) {
  const Axis& k = arguments.k;
  const u32 holders = THREADS >> k.bits, below = (1 << k.first_bit) - 1;
  const u32 holder = (thread_index() & below) | (thread_index() >> k.bits & ~below);
  const auto slot = [&](u32 split, int index, int word) {
    const u64 first = (u64(share.tile) * k.tiles + split) * (ROWS * COLUMNS);
    return arguments.partials + 4 * (((first + index) * SumWords::COUNT + word) * holders + holder);
  };
  if (k.lane() == 0)
    sums.for_each([&](int index, Sum& sum) {
      put_sum(sum, [&](int word, u32 bits) { store_global_if<4>(true, slot(share.split, index, word), bits); });
    });
  sync_block();  // With the counter's release and acquire, orders every split's stores before the last one's reads.
  const bool is_last = thread_index() == 0 && count_up(arguments.counters + 1 + share.tile, k.tiles) == k.tiles - 1;
  if (!sync_and_vote(1, THREADS, is_last)) return false;
  sums = {};
#pragma unroll 4
  for (u32 split = k.lane(); split < k.tiles; split += k.lanes())
    sums.for_each([&](int index, Sum& sum) {
      sum += get_sum([&](int word) { return load_global_if<4>(true, slot(split, index, word)); });
    });
  add_lanes(sums, k);
  return true;
}

DEVICE void store(const Sums& sums, const Arguments& arguments, const Share& share) {
  const Axis &m = arguments.m, &n = arguments.n;
  char* rows[TENSORS];
  for_each_index<FIRST_INPUT, TENSORS>([&]<int INDEX>() {
    const Tensor& tensor = arguments.tensors[INDEX];
    rows[INDEX] = share.matrix(arguments, INDEX) + share.row * tensor.row_stride + share.column * tensor.column_stride;
  });
  // Visits the next row of a tensor.
  const auto for_each_place = [&](int index, auto&& visit) {
    const Tensor& tensor = arguments.tensors[index];
    char* place = rows[index];
#pragma unroll
    for (int value = 0; value < COLUMNS; ++value, place += tensor.column_stride << n.bits)
      visit(value, share.column + value * n.lanes() < n.size, place);
    rows[index] += tensor.row_stride << m.bits;
  };
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (share.row + row * m.lanes() >= m.size) return;
    Chunk totals, inputs[larger(INPUTS, 1)], outputs[OUTPUTS];
    for_each_index<FIRST_INPUT, FIRST_OUTPUT>([&]<int INDEX>() {
      for_each_place(INDEX, [&](int value, bool is_inside, char* place) {
        const u32 bits = load_global_if<bytes_of(TYPES[INDEX])>(is_inside, place);
        inputs[INDEX - FIRST_INPUT].values[value] = decode<TYPES[INDEX]>(bits);
      });
    });
#pragma unroll
    for (int value = 0; value < COLUMNS; ++value) totals.values[value] = sums.rows[row][value];
#pragma unroll
    for (int value = 0; value < COLUMNS; ++value) evaluate(totals, inputs, arguments.scalars, outputs, value);
    for_each_index<FIRST_OUTPUT, TENSORS>([&]<int INDEX>() {
      for_each_place(INDEX, [&](int value, bool is_inside, char* place) {
        const u32 bits = encode<TYPES[INDEX]>(outputs[INDEX - FIRST_OUTPUT].values[value]);
        store_global_if<bytes_of(TYPES[INDEX])>(is_inside, place, bits);
      });
    });
  }
}

KERNEL(THREADS, 2) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const Share share(arguments);
  Sums sums = multiply(arguments, share);
  add_lanes(sums, arguments.k);
  if (arguments.k.tiles > 1 && !add_splits(sums, arguments, share)) return;
  if (arguments.k.lane() == 0 && share.batch < arguments.batch.size) store(sums, arguments, share);
}
