// Quantises the columns of matrices, and from the same read their rows if asked. A block stages one square tile.
#include "config.cuh"
#include "formats/quantizer.cuh"
#include "ptx/threads.cuh"

// `quantizing.py` mirrors it. Of each pair, the first is for the rows and the second for the columns.
struct Arguments {
  const char *values, *index;
  char* parts[2][2];  // Codes and scales.
  u64 rows, columns, layer_stride, row_stride, scale_strides[2][3];
  u64 is_gathered, has_rows;
};

using BlockQuantizer = Quantizer<CODE, SCALE>;
constexpr int BYTES = bytes_of(TYPE), VECTOR = sizeof(Words) / BYTES, WARPS = THREADS / WARP;
constexpr int PIECES = TILE / PIECE, LINES_AT_ONCE = THREADS / PIECES;

// A warp takes eight lines, and its lanes go through those before they go to the next piece. The padding of each row,
// and of each piece's height, spreads them over the banks whichever way the lines run.
DEVICE u32 staged(u32 row, u32 column) {
  return shared_base() + row * (TILE + VECTOR) * BYTES + row / PIECE * 2 * sizeof(Words) + column * BYTES;
}
DEVICE u32 maximum_of(u32 warp) { return staged(TILE, 0) + 4 * warp; }

struct Tile {
  u32 matrix, corner[2], sizes[2];  // The last two are of rows and then of columns.

  DEVICE explicit Tile(const Arguments& arguments) {
    const u32 down = ceil_div(arguments.rows, TILE), across = ceil_div(arguments.columns, TILE);
    matrix = block_index() / across / down;
    corner[0] = block_index() / across % down * TILE, corner[1] = block_index() % across * TILE;
    sizes[0] = smaller(TILE, arguments.rows - corner[0]), sizes[1] = smaller(TILE, arguments.columns - corner[1]);
  }
};

// What lies past the matrix is staged as zeros.
DEVICE void stage(const Arguments& arguments, const Tile& tile) {
  constexpr int PER_ROW = TILE / VECTOR, ROWS_AT_ONCE = THREADS / PER_ROW, TURNS = TILE / ROWS_AT_ONCE;
  const u32 first = thread_index() / PER_ROW, column = thread_index() % PER_ROW * VECTOR;
  const u32 width = smaller(VECTOR, excess(tile.sizes[1], column));
  const char* matrix = arguments.values + tile.matrix * arguments.layer_stride * BYTES;
  const bool is_aligned = (u64(matrix) | arguments.row_stride * BYTES) % sizeof(Words) == 0;
  u32 looked_up[TURNS];
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 row = first + turn * ROWS_AT_ONCE;
    looked_up[turn] = load_global_if<4>(arguments.is_gathered && row < tile.sizes[0],
                                        arguments.index + 4ull * (tile.corner[0] + row));
  }
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 row = first + turn * ROWS_AT_ONCE, present = row < tile.sizes[0] ? width : 0;
    const u32 line = arguments.is_gathered ? looked_up[turn] : tile.corner[0] + row;
    const char* source = matrix + (present ? line * arguments.row_stride + tile.corner[1] + column : 0) * BYTES;
    if (is_aligned) {
      async_copy<sizeof(Words)>(staged(row, column), source, present * BYTES);
    } else {
      Words words = {};
#pragma unroll
      for (int element = 0; element < VECTOR; ++element)
        words.bits[element * BYTES / 4] |=
            load_global_if<BYTES>(element < present, source + element * BYTES) << element * BYTES % 4 * 8;
      store_shared_words(staged(row, column), words);
    }
  }
  wait_async_copies();
  sync_block();  // Orders every thread's copies before the reads.
}

// Where a thread's pieces are, in rows or in columns.
DEVICE u32 own_line(int turn) { return turn * LINES_AT_ONCE + thread_index() / WARP * 8 + thread_index() % 8; }
DEVICE u32 own_position() { return thread_index() / 8 % PIECES * PIECE; }

template <bool OF_COLUMNS>
DEVICE auto read_piece(u32 line, u32 present) {
  Piece<OF_COLUMNS ? Type::fp32 : TYPE> piece{present, {}};
  if constexpr (OF_COLUMNS) {
    const u32 top = staged(own_position(), line);
#pragma unroll
    for (int element = 0; element < PIECE; ++element)
      piece.word_of(element) = bits_of(decode<TYPE>(load_shared<BYTES>(top + staged(element, 0) - staged(0, 0))));
  } else {
#pragma unroll
    for (int part = 0; part < piece.VECTORS; ++part)
      piece.vectors[part] = load_shared_words(staged(line, own_position()) + part * sizeof(Words));
  }
  return piece;
}

DEVICE float largest_in_tile() {
  float largest = 0.0f;
#pragma unroll 1
  for (int turn = 0; turn < TILE / LINES_AT_ONCE; ++turn)
    largest = fmaxf(largest, BlockQuantizer::largest_in(read_piece<false>(own_line(turn), PIECE)));
  largest = largest_in_lanes(largest, 1, WARP);
  if (thread_index() % WARP == 0) store_shared(maximum_of(thread_index() / WARP), bits_of(largest));
  sync_block();  // Orders every warp's store before the loads.
  return largest_in_lanes(decode<Type::fp32>(load_shared<4>(maximum_of(thread_index() % WARPS))), 1, WARPS);
}

template <bool OF_COLUMNS>
DEVICE void quantize_lines(const Arguments& arguments, const Tile& tile, float of_tile) {
  const u32 lines = OF_COLUMNS ? arguments.columns : arguments.rows;
  const u32 length = OF_COLUMNS ? arguments.rows : arguments.columns;
  const u32 position = tile.corner[!OF_COLUMNS] + own_position();
  const u32 present = smaller(PIECE, excess(tile.sizes[!OF_COLUMNS], own_position()));
  const u64(&strides)[3] = arguments.scale_strides[OF_COLUMNS];
#pragma unroll 1
  for (int turn = 0; turn < TILE / LINES_AT_ONCE; ++turn) {
    const auto piece = read_piece<OF_COLUMNS>(own_line(turn), present);
    const BlockQuantizer quantizer(
        BLOCK_LINES > 1 ? of_tile : largest_in_lanes(BlockQuantizer::largest_in(piece), 8, 8 * BLOCK_LENGTH / PIECE));
    if (present == 0 || own_line(turn) >= tile.sizes[OF_COLUMNS]) continue;
    const u32 line = tile.corner[OF_COLUMNS] + own_line(turn);
    const u64 first = (u64(tile.matrix) * lines + line) * length + position;
    char* codes = arguments.parts[OF_COLUMNS][0] + first / BlockQuantizer::CODES_PER_BYTE;
    if (length % PIECE == 0) quantizer.store<true>(codes, piece);
    else quantizer.store<false>(codes, piece);
    const u64 place = tile.matrix * strides[0] + line / BLOCK_LINES * strides[1] + position / BLOCK_LENGTH * strides[2];
    store_global_if<bytes_of(SCALE)>(line % BLOCK_LINES == 0 && position % BLOCK_LENGTH == 0,
                                     arguments.parts[OF_COLUMNS][1] + place * bytes_of(SCALE), quantizer.scale);
  }
}

// Several blocks share an SM, so that some load while others compute.
KERNEL(THREADS, BYTES == 2 ? 4 : 3) KERNEL_NAME(KERNEL_ARGUMENT Arguments arguments) {
  const Tile tile(arguments);
  follow_previous_kernel();
  stage(arguments, tile);
  const float of_tile = BLOCK_LINES > 1 ? largest_in_tile() : 0.0f;
  if (arguments.has_rows) quantize_lines<false>(arguments, tile, of_tile);
  quantize_lines<true>(arguments, tile, of_tile);
}
