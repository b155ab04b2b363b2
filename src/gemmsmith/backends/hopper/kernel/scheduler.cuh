// The tile scheduler: which tile and K range does this worker take next?
//
// A worker is a cluster of blocks, or one block. Tiles here are a whole cluster's, since blocks
// that multicast must walk in step. This file is plain C++ so that a host test can enumerate it.
#pragma once
#include "types.cuh"

struct TileGrid {
  u32 m, n, k;
  u32 tile_rows, tile_columns;
  u32 tiles;             // Over all batches. Ragged groups may have fewer.
  u32 k_steps;           // Of a whole tile, or of a typical one among groups.
  u32 workers;
  u32 band;              // Width of a raster band, in tiles.
  u32 bands_of_columns;  // Otherwise bands of rows.
  u32 splits;            // Split-K: K ranges of a tile,
  u32 peers;           // and the workers that they are dealt to.
  u32 whole_tiles;       // Stream-K: how many tiles are not shared.
  u32 group_count;
  const char* groups;  // The offsets, or the table of a list.
  i64 offset_stride;   // In bytes.
  u32 wide_offsets;
  u32 segment_sizes[4];
  u32 first_batch;   // An exchange: the piece of the first turn.
  u32 early_tiles;   // A scatter: what `workers` take,
  u32 late_workers;  // and those that take the rest.
};

// The workers that share a tile's K. They count their arrivals at `lock`, and `index` follows the order of K.
struct SplitPeers {
  u32 lock, index, count;
};

struct Range {
  u32 begin, end;

  DEVICE u32 size() const { return end - begin; }
};

struct Unit {
  u32 batch, tile_row, tile_column;  // A group is a batch, and counts its tiles from its own corner.
  u32 k_begin, k_end;                // In steps. May be empty.
  SplitPeers peers;
  Range rows, columns, depth;  // Of the whole group, in elements.
  u32 deferred = 0;            // This many of the first steps are taken last.
  u32 segment = 0;             // Of the rows or the columns. It counts its tiles from its own corner.

  DEVICE u32 steps() const { return k_end - k_begin; }

  // Tiles that run together form a near-square patch of a band, so their operands meet in L2.
  // Every other band runs backwards and starts on the operand that the last one ended on.
  DEVICE void place(const TileGrid& grid, u32 tile_rows, u32 tile_columns, u32 tile_in_batch) {
    const u32 across = grid.bands_of_columns ? tile_columns : tile_rows;
    const u32 along = grid.bands_of_columns ? tile_rows : tile_columns;
    const u32 band = tile_in_batch / (grid.band * along), in_band = tile_in_batch - band * grid.band * along;
    const u32 width = smaller(grid.band, across - band * grid.band);
    const u32 advance = in_band / width;
    const u32 sideways = band * grid.band + in_band - advance * width;
    const u32 forwards = band % 2 ? along - 1 - advance : advance;
    tile_row = grid.bands_of_columns ? forwards : sideways;
    tile_column = grid.bands_of_columns ? sideways : forwards;
  }
};

// Numbers the tiles of a batch of equal products. groups.cuh has the other ways.
struct DenseTiles {
  static constexpr bool ONE_DEPTH = true;

  // For one warp, before the block's first barrier.
  DEVICE static void survey(const TileGrid&, u32 /*lane*/) {}

  DEVICE static u32 count(const TileGrid& grid) { return grid.tiles; }

  DEVICE static Unit whole_tile(const TileGrid& grid, u32 tile) {
    const u32 per_batch = grid.tile_rows * grid.tile_columns, batch = tile / per_batch;
    Unit unit{batch, 0, 0, 0, grid.k_steps, {tile, 0, 1}, {0, grid.m}, {0, grid.n}, {0, grid.k}};
    unit.place(grid, grid.tile_rows, grid.tile_columns, tile - batch * per_batch);
    return unit;
  }
};

// The batch is the pieces of an exchange, taken in a ring.
struct RotatedTiles : DenseTiles {
  DEVICE static Unit whole_tile(const TileGrid& grid, u32 tile) {
    const u32 ahead = grid.first_batch * grid.tile_rows * grid.tile_columns, left = grid.tiles - ahead;
    Unit unit = DenseTiles::whole_tile(grid, tile < left ? ahead + tile : tile - left);
    unit.peers.lock = tile;
    return unit;
  }
};

// `total` steps cut into `parts` runs whose lengths differ by at most one, the longer ones first.
struct EvenShares {
  u32 length, longer;

  DEVICE EvenShares(u32 total, u32 parts) : length(total / parts), longer(total % parts) {}
  DEVICE u32 begin(u32 part) const { return part * length + smaller(part, longer); }
  DEVICE u32 owner(u32 step) const {
    return step < longer * (length + 1) ? step / (length + 1) : (step - longer) / length;
  }
};

// Whole tiles, dealt round-robin. With a worker for each tile this is the classic grid.
template <class Tiles>
class TileScheduler {
 public:
  DEVICE TileScheduler(const TileGrid& grid, u32 worker, u32 /*split_in_cluster*/) : grid_(grid), tile_(worker) {}

  DEVICE bool next(Unit& unit) {
    if (tile_ >= Tiles::count(grid_)) return false;
    unit = Tiles::whole_tile(grid_, tile_);
    tile_ += grid_.workers;
    return true;
  }

 private:
  const TileGrid& grid_;
  u32 tile_;
};

// Whole tiles, in two shifts of workers that are numbered by tickets. So when a worker takes a late tile, and may
// wait, every early tile has a worker that is running or done.
template <class Tiles>
class ShiftScheduler {
 public:
  DEVICE ShiftScheduler(const TileGrid& grid, u32 worker, u32 /*split_in_cluster*/)
      : grid_(grid), is_late_(worker >= grid.workers),
        tile_(is_late_ ? grid.early_tiles + worker - grid.workers : worker) {}

  DEVICE bool next(Unit& unit) {
    if (tile_ >= (is_late_ ? grid_.tiles : grid_.early_tiles)) return false;
    unit = Tiles::whole_tile(grid_, tile_);
    tile_ += is_late_ ? grid_.late_workers : grid_.workers;
    return true;
  }

 private:
  const TileGrid& grid_;
  bool is_late_;
  u32 tile_;
};

// Split-K. A worker takes CLUSTER_SPLITS * BLOCK_SPLITS neighbouring K ranges of a tile, which it
// sums on chip; ranges past the last are empty. Where `workers` is a multiple of `peers`, a
// worker always has the same index among its peers, and the index before it is the worker before it.
template <class Tiles, int CLUSTER_SPLITS, int BLOCK_SPLITS>
class SplitKScheduler {
 public:
  DEVICE SplitKScheduler(const TileGrid& grid, u32 worker, u32 split_in_cluster)
      : grid_(grid), number_(worker), split_in_cluster_(split_in_cluster) {}

  DEVICE bool next(Unit& unit) {
    const u32 tile = number_ / grid_.peers, peer = number_ - tile * grid_.peers;
    if (tile >= Tiles::count(grid_)) return false;
    unit = Tiles::whole_tile(grid_, tile);
    const EvenShares shares(unit.steps(), grid_.splits);
    const u32 split = (peer * CLUSTER_SPLITS + split_in_cluster_) * BLOCK_SPLITS;
    unit.k_begin = shares.begin(smaller(split, grid_.splits));
    unit.k_end = shares.begin(smaller(split + BLOCK_SPLITS, grid_.splits));
    unit.peers = {tile, peer, grid_.peers};
    number_ += grid_.workers;
    return true;
  }

  // The workspace slot of one of the peers.
  DEVICE static u32 slot(const SplitPeers& peers, u32 index) { return peers.lock * peers.count + index; }

 private:
  const TileGrid& grid_;
  u32 number_, split_in_cluster_;
};

// Stream-K: whole tiles first, then an equal share of the K steps of all other tiles.
// A share is walked from its last tile to its first. The part that the next worker needs is thus
// done first, and the part that needs the previous worker last, when that one has long been ready.
//
// Workers share operands in L2 only while they are at the same depth. Those on a tile's head are, since they
// start together, and so are those on a tail, since they end together. Any other unit is rotated to join the heads.
//
// Groups differ in depth. Each of their tiles counts as `k_steps` shares, over which its own steps are spread.
template <class Tiles>
class StreamKScheduler {
 public:
  DEVICE StreamKScheduler(const TileGrid& grid, u32 worker, u32 /*split_in_cluster*/)
      : grid_(grid), worker_(worker), tile_(worker), end_(shares().begin(worker + 1)) {}

  DEVICE bool next(Unit& unit) {
    if (tile_ < whole_tiles()) {
      unit = Tiles::whole_tile(grid_, tile_);
      tile_ += grid_.workers;
      return true;
    }
    const EvenShares all = shares();
    const u32 begin = all.begin(worker_);
    if (end_ == begin) return false;
    const u32 tile = (end_ - 1) / grid_.k_steps, tile_begin = tile * grid_.k_steps;
    const u32 first = all.owner(tile_begin), last = all.owner(tile_begin + grid_.k_steps - 1);
    const Range share{larger(begin, tile_begin) - tile_begin, end_ - tile_begin};
    unit = Tiles::whole_tile(grid_, whole_tiles() + tile);
    unit.peers = {first, worker_ - first, last - first + 1};
    if constexpr (Tiles::ONE_DEPTH) {
      const bool tail = share.begin > 0 && share.end == grid_.k_steps;
      const u32 steps = share.size(), steps_done = all.begin(worker_ + 1) - end_;
      unit.k_begin = share.begin, unit.k_end = share.end;
      if (!tail) unit.deferred = (steps_done + steps - share.begin % steps) % steps;
    } else {
      const EvenShares spread(unit.steps(), grid_.k_steps);
      unit.k_begin = spread.begin(share.begin), unit.k_end = spread.begin(share.end);
    }
    end_ = tile_begin + share.begin;
    return true;
  }

  // A worker shares at most two tiles, and comes first in at most one of them.
  DEVICE static u32 slot(const SplitPeers& peers, u32 index) { return 2 * (peers.lock + index) + (index == 0); }

 private:
  // Ragged groups may make fewer tiles than the host allowed for.
  DEVICE u32 whole_tiles() const {
    return Tiles::ONE_DEPTH ? grid_.whole_tiles : smaller(grid_.whole_tiles, Tiles::count(grid_));
  }
  DEVICE EvenShares shares() const { return {(Tiles::count(grid_) - whole_tiles()) * grid_.k_steps, grid_.workers}; }

  const TileGrid& grid_;
  u32 worker_, tile_, end_;
};

// Where a peer's subtree of `leaves` leaves joins its sibling, if `sibling < peers.count`.
// A subtree goes by the index of its first leaf, and a node by the first worker on its right.
struct TreeNode {
  u32 subtree, sibling, lock;

  DEVICE TreeNode(const SplitPeers& peers, u32 leaves)
      : subtree(peers.index & ~(leaves - 1)), sibling(subtree ^ leaves), lock(peers.lock + larger(subtree, sibling)) {}
};
