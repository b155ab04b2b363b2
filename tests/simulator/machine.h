// A Hopper GPU, as far as the kernel's PTX wrappers can tell, with a fiber for each thread.
//
// It is as unhelpful as the hardware may be: clusters start in any order and few at a time, copies
// land late and out of order, and a wgmma or a TMA store reads shared memory at the last moment.
// What does not depend on the kernel is in machine.cpp, which is compiled once.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "types.cuh"

namespace simulator {

constexpr u32 SHARED_BASE = 1024;
constexpr char POISON = char(0xFF);  // NaN in every format.

using Action = std::function<void()>;

// Asynchronous work of one thread, in committed groups.
struct Queue {
  std::vector<Action> open;
  std::deque<std::vector<Action>> committed;

  void commit();
  void finish_all_but(size_t pending);
};

struct Rendezvous {
  u32 arrived = 0, generation = 0;
  bool votes = false, result = false;
};

struct Barrier {
  i64 expected, pending, bytes = 0;
  u32 parity = 0;
};

struct Cluster;

struct Block {
  Cluster* cluster;
  u32 index, rank, running;
  std::vector<char> shared;
  std::map<u32, Barrier> barriers;
  Rendezvous named[16], warps[32];
  u32 lane_words[1024];
  const double* lane_fragments[1024][2];
};

struct Thread {
  Block* block;
  u32 index;
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  std::function<bool()> may_run;
  bool done = false, may_touch_memory = false;
  Queue wgmmas, stores, copies;
};

struct Cluster {
  std::deque<Block> blocks;
  std::deque<Thread> threads;
  u32 running;
  Rendezvous rendezvous;
};

struct Launch {
  u32 blocks, threads, cluster_blocks, shared_bytes, resident_clusters, seed;
  u64 forbidden_address;
  u32 laggards;  // A bit for each warpgroup of a block that runs only when nothing else can happen.
  bool (*copy_engines)(bool is_stuck);  // If any. It says whether it has done anything.
};

extern Thread* current;
extern std::vector<Action> in_flight;
extern u64 forbidden_address;

// Returns what went wrong, or nothing.
const char* run(Action entry, const Launch& launch);

void require(bool condition, const char* message);
void yield();
bool run_copy_engines(bool is_stuck);
void wait_until(std::function<bool()> condition);
// `threads` may shrink while threads wait, as a cluster's does when some exit.
bool meet(Rendezvous& point, const u32& threads, bool vote = false);

char* shared(Block& block, u32 address, u32 bytes, u32 alignment);
Block& remote(u32 rank);

void set_up_barrier(u32 address, u32 arrivals);
void update_barrier(Block& block, u32 address, i64 arrivals, i64 bytes);
void wait_on_barrier(u32 address, u32 parity);

inline void touch_global_memory() { require(current->may_touch_memory, "global access before the dependency wait"); }

template <class Value>
Value& shared_value(u32 address, Block& block = *current->block) {
  return *reinterpret_cast<Value*>(shared(block, address, sizeof(Value), sizeof(Value)));
}

inline u32 swizzled(u32 address, u32 span) { return address ^ address / 128 % (span / 16) * 16; }

}  // namespace simulator
