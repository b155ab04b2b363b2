// Loads an operand of any strides and alignment with a warpgroup.
#pragma once
#include "operand.cuh"

template <int INDEX>
class ThreadLoader : public Loader {
  using Loaded = Operand<INDEX>;
  using Source = Loaded::Source;
  using Tile = Loaded::Tile;
  static constexpr int BYTES = Source::ELEMENT_BYTES;

 public:
  static constexpr bool BY_ASYNC_COPY = Source::VECTOR_BYTES >= 4;  // Its least size.

  // Strides are copied here, or the loops would read them again after every access.
  DEVICE ThreadLoader(const Arguments& arguments, const Unit& unit, BlockCoords block, u32 /*thread*/)
      : rows_(Loaded::rows_present(unit, block)), depth_(unit.depth.size()) {
    const Source source(arguments, unit.batch);
    corner_ = source.at(rows_ ? Loaded::first_row(unit, block) : 0, unit.depth.begin);
    line_bytes_ = source.line_bytes(), step_bytes_ = source.step() * BYTES;
  }

  DEVICE void load_by_threads(u32 step, u32 stage, u32 thread) const {
    const u32 tile = Shared::operand(INDEX, stage);
    if constexpr (BY_ASYNC_COPY) copy_vectors(step, tile, thread);
    else if (step_bytes_ == BYTES) shift_words(step, tile, thread);
    else gather_elements(step, tile, thread);
  }

 private:
  // In each panel a thread takes a piece of WIDTH elements, at one position of every LINES_AT_ONCE-th line.
  static constexpr int WIDTH = (BY_ASYNC_COPY ? Source::VECTOR_BYTES : sizeof(Words)) / BYTES;
  static constexpr int THREADS_PER_LINE = Tile::PANEL_LENGTH / WIDTH, LINES_AT_ONCE = WARPGROUP / THREADS_PER_LINE;
  static constexpr int TURNS = ceil_div(Tile::LINES, LINES_AT_ONCE), PIECES = Tile::PANELS * TURNS;

  struct Piece {
    bool in_tile, in_group;  // Of its line.
    u32 offset, length;      // It is shorter than WIDTH where the line ends.
    const char* source;

    DEVICE u32 present() const { return in_group ? length : 0; }
  };

  DEVICE Piece piece(u32 step, u32 thread, u32 index) const {
    const u32 k = step * TILE_K, first_line = thread / THREADS_PER_LINE, further = index % TURNS * LINES_AT_ONCE;
    const u32 line = first_line + further;
    const u32 position = index / TURNS * Tile::PANEL_LENGTH + thread % THREADS_PER_LINE * WIDTH;
    const u32 length = smaller(WIDTH, excess(Source::position(rows_, depth_ - k), position));
    const char* first = corner_ + (Source::line(0, k) + first_line) * line_bytes_ +
                        (Source::position(0, k) + position) * (Source::VECTOR_BYTES > BYTES ? BYTES : step_bytes_);
    return {Tile::LINES % LINES_AT_ONCE == 0 || line < Tile::LINES, line < Source::line(rows_, depth_ - k),
            Tile::offset(line, position), length, first + further * line_bytes_};
  }

  // A copy of no bytes reads nothing, and fills with zeros what lies past K. What lies past the last row is skipped.
  DEVICE void copy_vectors(u32 step, u32 tile, u32 thread) const {
    const u32 first_line = thread / THREADS_PER_LINE;
    const u32 lines = excess(Source::line(rows_, depth_ - step * TILE_K), first_line);
    const i64 stride = LINES_AT_ONCE * line_bytes_;
#pragma unroll 1
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const Piece first = piece(step, thread, panel * TURNS);
      if (!Loaded::K_MAJOR && first.length == 0) return;
      const char* source = first.source;
#pragma unroll
      for (int line = 0; line < Tile::LINES; line += LINES_AT_ONCE, source += stride)
        if (Loaded::K_MAJOR ? line < lines : Tile::LINES % LINES_AT_ONCE == 0 || first_line + line < Tile::LINES)
          async_copy<WIDTH * BYTES>(Tile::beyond(tile + first.offset, line, 0), source,
                                    line < lines ? first.length * BYTES : 0);
    }
  }

  // Contiguous lines that may start in the middle of a word. A piece is up to four aligned words and then
  // half a word, so nothing past its end is read. Speed is a matter of how many are in flight in registers.
  DEVICE void shift_words(u32 step, u32 tile, u32 thread) const {
    constexpr int WORDS = sizeof(Words) / 4, IN_FLIGHT = ceil_div(PIECES, ceil_div(PIECES, PIECES_IN_FLIGHT));
    const u32 lead = u64(piece(step, thread, 0).source) % 4;  // All of a thread's pieces are alike in this.
    const auto extent_of = [&](const Piece& part) { return part.length ? lead + part.length * BYTES : 0; };
#pragma unroll 1
    for (int first = 0; first < PIECES; first += IN_FLIGHT) {
      u32 words[IN_FLIGHT][WORDS], halves[IN_FLIGHT];
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        const Piece part = piece(step, thread, first + turn);
        const bool wanted = part.in_group && first + turn < PIECES;
        const u32 bytes = extent_of(part);
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
          words[turn][word] = load_global_if<4>(wanted && word < bytes / 4, part.source - lead + 4 * word);
        halves[turn] = load_global_if<2>(wanted && bytes % 4 > 0, part.source - lead + bytes / 4 * 4);
      }
#pragma unroll
      for (int turn = 0; turn < IN_FLIGHT; ++turn) {
        const Piece part = piece(step, thread, first + turn);
        const auto word_at = [&](int word) {
          return word == extent_of(part) / 4 ? halves[turn] : word < WORDS ? words[turn][word % WORDS] : 0;
        };
        Words vector;
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
          vector.bits[word] = funnel_right(word_at(word), word_at(word + 1), 8 * lead);
        if (part.in_tile && first + turn < PIECES) store_shared_words(tile + part.offset, vector);
      }
    }
  }

  DEVICE void gather_elements(u32 step, u32 tile, u32 thread) const {
#pragma unroll 1
    for (int index = 0; index < PIECES; ++index) {
      const Piece part = piece(step, thread, index);
      Words vector = {};
#pragma unroll
      for (int element = 0; element < WIDTH; ++element)
        vector.bits[element / 2] |= load_global_if<BYTES>(element < part.present(), part.source + element * step_bytes_)
                                    << element % 2 * 16;
      if (part.in_tile) store_shared_words(tile + part.offset, vector);
    }
  }

  const char* corner_;
  i64 line_bytes_, step_bytes_;
  u32 rows_, depth_;
};
