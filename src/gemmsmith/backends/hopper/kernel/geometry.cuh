// Who holds what: blocks in a cluster, warpgroups in a block, values in a thread.
#pragma once
#include "config.cuh"
#include "ptx/threads.cuh"
#include "scheduler.cuh"

constexpr int WGMMA_M = 64, WGMMA_K = 16;
constexpr int FP32_K = 32;  // The fp32 values in a line of 128 bytes.

constexpr bool GROUPED = GROUPING != Grouping::none, LISTED = GROUPING == Grouping::list;
// Segments cut one dimension into a few parts, each with arguments of its own.
constexpr bool SUMS_SEGMENTS = SEGMENTED == Grouping::depth, SIDE_BY_SIDE = SEGMENTS > 1 && !SUMS_SEGMENTS;

constexpr bool GATHERS = EXCHANGE == ExchangeKind::gather, SCATTERS = EXCHANGE == ExchangeKind::scatter;

// A team of consumer warpgroups holds one tile. Ping-pong teams take alternate tiles, and the
// teams of a local split take alternate K steps of the same tile.
constexpr bool PINGPONG = PIPELINE == Pipeline::pingpong;
constexpr int WARPGROUPS_M = TILE_M / WARP_M, WARPGROUPS_N = TILE_N / WARP_N;
constexpr int TEAM_WARPGROUPS = WARPGROUPS_M * WARPGROUPS_N;
constexpr int CONSUMERS = TEAM_WARPGROUPS * (PINGPONG ? 2 : BLOCK_SPLITS);
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP;

// A *crew* is the warpgroups that finish their slices together: one, or two of a team, one above the other,
// that share the blocks of a quantised result. They take the same way through every unit and every reduction.
constexpr int CREW_THREADS = CREW * WARPGROUP;
static_assert(CREW == 1 || (WARPGROUPS_M % CREW == 0 && BUNDLE_M == WARP_M && !SECOND_KERNEL));

// A cluster is CLUSTER_SPLITS groups of blocks, and each group multicasts within itself.
constexpr int MULTICAST_BLOCKS = CLUSTER_M * CLUSTER_N, CLUSTER_BLOCKS = MULTICAST_BLOCKS * CLUSTER_SPLITS;
constexpr bool REDUCES_ON_CHIP = REDUCTION == ReductionKind::cluster || REDUCTION == ReductionKind::local;
constexpr int ON_CHIP_SPLITS = CLUSTER_SPLITS * BLOCK_SPLITS;

constexpr u32 PRODUCER_BARRIER = 15;  // The last named barrier. `ThreadCoords` has the others.

// A block's place in its cluster.
struct BlockCoords {
  u32 row, column, split;

  DEVICE static BlockCoords of_rank(u32 rank) {
    return {rank % CLUSTER_M, rank / CLUSTER_M % CLUSTER_N, rank / MULTICAST_BLOCKS % CLUSTER_SPLITS};
  }
  DEVICE static BlockCoords mine() { return of_rank(CLUSTER_BLOCKS > 1 ? cluster_rank() : 0); }
  DEVICE u32 rank() const { return split * MULTICAST_BLOCKS + column * CLUSTER_M + row; }
  DEVICE u32 first_row(const Unit& unit) const { return unit.rows.begin + (unit.tile_row * CLUSTER_M + row) * TILE_M; }
  DEVICE u32 first_column(const Unit& unit) const {
    return unit.columns.begin + (unit.tile_column * CLUSTER_N + column) * TILE_N;
  }
};

// A consumer thread's place. Its warpgroup holds one *slice* of the cluster's tile.
constexpr int SLICES = MULTICAST_BLOCKS * TEAM_WARPGROUPS;

struct ThreadCoords {
  BlockCoords block;
  u32 consumer;  // Owns a named barrier and the epilogue's shared memory.
  u32 member;    // Within its team.
  u32 thread;    // Within its warpgroup.

  DEVICE u32 team() const { return consumer / TEAM_WARPGROUPS; }
  DEVICE u32 slice() const { return (block.column * CLUSTER_M + block.row) * TEAM_WARPGROUPS + member; }
  DEVICE u32 on_chip_split() const { return BLOCK_SPLITS > 1 ? team() : block.split; }
  DEVICE u32 row_in_tile() const { return member % WARPGROUPS_M * WARP_M; }
  DEVICE u32 column_in_tile() const { return member / WARPGROUPS_M * WARP_N; }
  DEVICE u32 first_row(const Unit& unit) const { return block.first_row(unit) + row_in_tile(); }
  DEVICE u32 first_column(const Unit& unit) const { return block.first_column(unit) + column_in_tile(); }
  DEVICE u32 place_in_crew() const { return member % CREW; }
  DEVICE u32 consumer_at(u32 place) const { return consumer - place_in_crew() + place; }  // In its crew.
  DEVICE u32 thread_in_crew() const { return place_in_crew() * WARPGROUP + thread; }
  DEVICE bool leads_crew() const { return thread_in_crew() == 0; }
  DEVICE bool crew_is_outside(const Unit& unit) const {
    return first_row(unit) - place_in_crew() * WARP_M >= unit.rows.end || first_column(unit) >= unit.columns.end;
  }
  DEVICE u32 lane() const { return thread % WARP; }
  DEVICE u32 warp() const { return thread / WARP; }

  // Named barriers: the block's, the consumers', one for each warpgroup, and one for each crew of two.
  DEVICE void sync_consumers() const { sync_threads(1, CONSUMER_THREADS); }
  DEVICE void sync_warpgroup() const { sync_threads(2 + consumer, WARPGROUP); }
  DEVICE u32 crew_barrier() const { return CREW == 1 ? 2 + consumer : 2 + CONSUMERS + consumer / CREW; }
  DEVICE void sync_crew() const { sync_threads(crew_barrier(), CREW_THREADS); }
  // A branch on a vote that may differ in a warp would take the main loop's descriptors out of the uniform registers.
  DEVICE bool any_in_crew(bool vote) const { return warp_uniform(sync_and_vote(crew_barrier(), CREW_THREADS, vote)); }
};

// A slice leaves the accumulators in *chunks* of 64 rows by CHUNK_N columns, in wgmma's layout:
// for every 8 columns a thread holds one quad, two neighbours in each of two rows 8 apart.
constexpr int CHUNKS_N = WARP_N / CHUNK_N, CHUNKS = WARP_M / WGMMA_M * CHUNKS_N;
constexpr int CHUNK_QUADS = CHUNK_N / 8, CHUNK_VALUES = 4 * CHUNK_QUADS;

// A *bundle* is the chunks that one warpgroup must finish in a row, and they are numbered in a row.
// It is one chunk, unless the blocks of quantised outputs need more. A crew's bundles together hold whole blocks.
constexpr int BUNDLE_HEIGHT = BUNDLE_M / WGMMA_M, BUNDLE_CHUNKS = BUNDLE_HEIGHT * BUNDLE_N / CHUNK_N;
constexpr int BUNDLES = CHUNKS / BUNDLE_CHUNKS;

struct Chunk {
  float values[CHUNK_VALUES];

  DEVICE static constexpr u32 at(u32 down, u32 across) {
    return (down / BUNDLE_HEIGHT * CHUNKS_N + across) * BUNDLE_HEIGHT + down % BUNDLE_HEIGHT;
  }
  DEVICE static u32 first_row(u32 chunk) {
    return (chunk / (BUNDLE_HEIGHT * CHUNKS_N) * BUNDLE_HEIGHT + chunk % BUNDLE_HEIGHT) * WGMMA_M;
  }
  DEVICE static u32 first_column(u32 chunk) { return chunk / BUNDLE_HEIGHT % CHUNKS_N * CHUNK_N; }

  // Splits that sum on chip take turns to finish a bundle.
  DEVICE static u32 owner(u32 chunk) { return chunk / BUNDLE_CHUNKS % ON_CHIP_SPLITS; }
  DEVICE static u32 first_owned(u32 split) { return split * BUNDLE_CHUNKS; }
  DEVICE static u32 next_owned(u32 chunk) {
    return chunk + 1 + ((chunk + 1) % BUNDLE_CHUNKS ? 0 : (ON_CHIP_SPLITS - 1) * BUNDLE_CHUNKS);
  }

  DEVICE static u32 row(const ThreadCoords& coords, int value) {
    return coords.warp() * 16 + coords.lane() / 4 + value / 2 % 2 * 8;
  }
  DEVICE static u32 column(const ThreadCoords& coords, int value) {
    return value / 4 * 8 + coords.lane() % 4 * 2 + value % 2;
  }
};

// One chunk of each product.
constexpr int PRODUCTS = DUAL_SIDE < 0 ? 1 : 2;
constexpr int ACCUM_QUADS = PRODUCTS * CHUNK_QUADS, ACCUM_VALUES = 4 * ACCUM_QUADS;

struct AccumChunk {
  float values[ACCUM_VALUES];

  DEVICE Quad quad(int index) const {
    return {{values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]}};
  }
  DEVICE void set_quad(int index, const Quad& quad) {
#pragma unroll
    for (int value = 0; value < 4; ++value) values[4 * index + value] = quad.values[value];
  }
  DEVICE void operator+=(const AccumChunk& other) {
#pragma unroll
    for (int value = 0; value < ACCUM_VALUES; ++value) values[value] += other.values[value];
  }
};

// Index only with constants, or the compiler moves the registers to local memory.
struct Accumulators {
  AccumChunk chunks[CHUNKS];

  // The registers of one wgmma: 64 rows by WARP_N columns.
  DEVICE float& of_wgmma(int product, int row_block, int value) {
    return chunks[Chunk::at(row_block, value / CHUNK_VALUES)].values[product * CHUNK_VALUES + value % CHUNK_VALUES];
  }

  template <class Visit>
  DEVICE void for_each_chunk(Visit&& visit) {
    for_each_index<0, CHUNKS>([&]<int CHUNK>() { visit(CHUNK, chunks[CHUNK]); });  // A long loop may stay a loop.
  }

  // For a visit whose code, repeated for each chunk, could outgrow the instruction cache.
  template <class Visit>
  DEVICE void finish_each_chunk(Visit&& finish) {
    if constexpr (!LONG_EPILOGUE) return for_each_chunk(finish);
#pragma unroll 1
    for (u32 chunk = 0; chunk < CHUNKS; ++chunk) finish(chunk, pick(chunk));
  }

 private:
  // Finds a chunk by bisection. The pins keep the branches: selects would cost an instruction for every accumulator.
  template <int FIRST = 0, int END = CHUNKS>
  DEVICE AccumChunk pick(u32 chunk) const {
    if constexpr (constexpr int MIDDLE = (FIRST + END) / 2; MIDDLE > FIRST) {
      return chunk < MIDDLE ? pick<FIRST, MIDDLE>(chunk) : pick<MIDDLE, END>(chunk);
    } else {
      AccumChunk picked = chunks[FIRST];
      for (float& value : picked.values) pin_register(value);
      return picked;
    }
  }
};
