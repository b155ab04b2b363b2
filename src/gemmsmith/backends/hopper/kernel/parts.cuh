// The tile scheduler and the reduction behind each of the schedule's names.
#pragma once
#include "groups.cuh"
#include "reduction/chain.cuh"
#include "reduction/counters.cuh"
#include "reduction/on_chip.cuh"
#include "reduction/second_kernel.cuh"
#include "reduction/tree.cuh"
#include "segments.cuh"

template <class SchedulerPart, class ReductionPart>
struct Pair {
  using Scheduler = SchedulerPart;
  using Reduction = ReductionPart;
};

using BatchedTiles = Conditional<GATHERS || SCATTERS, RotatedTiles, DenseTiles>;
using UngroupedTiles = Conditional<SIDE_BY_SIDE, SegmentedTiles, BatchedTiles>;
using Tiles = Conditional<LISTED, ListedTiles, Conditional<GROUPED, RaggedTiles, UngroupedTiles>>;
using Wholes = Conditional<SCATTERS, ShiftScheduler<Tiles>, TileScheduler<Tiles>>;
using Splits = SplitKScheduler<Tiles, CLUSTER_SPLITS, BLOCK_SPLITS>;
using Streams = StreamKScheduler<Tiles>;

template <ReductionKind> struct Parts;
template <> struct Parts<ReductionKind::none> : Pair<Wholes, NoReduction> {};
template <> struct Parts<ReductionKind::atomic> : Pair<Splits, AtomicSum<MEMORY_ORDER>> {};
template <> struct Parts<ReductionKind::buffers> : Pair<Splits, Buffers<Splits>> {};
template <> struct Parts<ReductionKind::counted> : Pair<Splits, CountedBuffers<Splits>> {};
template <> struct Parts<ReductionKind::last_arrival> : Pair<Splits, LastArrival<Splits>> {};
template <> struct Parts<ReductionKind::serial> : Pair<Splits, Chain> {};
template <> struct Parts<ReductionKind::cluster> : Pair<Splits, OnChip<Splits, BetweenBlocks>> {};
template <> struct Parts<ReductionKind::local> : Pair<Splits, OnChip<Splits, BetweenTeams>> {};
template <> struct Parts<ReductionKind::linear> : Pair<Streams, Chain> {};
template <> struct Parts<ReductionKind::tree> : Pair<Streams, Tree<Streams>> {};

using Scheduler = Parts<REDUCTION>::Scheduler;
using Reduction = Parts<REDUCTION>::Reduction;
