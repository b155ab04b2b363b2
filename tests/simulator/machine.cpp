#include "machine.h"

#include <random>

namespace simulator {

constexpr size_t STACK_BYTES = 128 << 10;

Thread* current;
std::vector<Action> in_flight;
u64 forbidden_address;

static ucontext_t scheduler;
static std::string failure;
static Action kernel;
static bool (*copy_engines)(bool);

void Queue::commit() { committed.push_back(std::move(open)), open.clear(); }

void Queue::finish_all_but(size_t pending) {
  for (; committed.size() > pending; committed.pop_front())
    for (Action& action : committed.front()) action();
}

void require(bool condition, const char* message) {
  if (condition) return;
  if (failure.empty()) failure = message;
  if (current) swapcontext(&current->context, &scheduler);
}

bool run_copy_engines(bool is_stuck) { return copy_engines && copy_engines(is_stuck); }

void yield() { swapcontext(&current->context, &scheduler); }

void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  current->may_run = std::move(condition);
  yield();
}

bool meet(Rendezvous& point, const u32& threads, bool vote) {
  const u32 generation = point.generation;
  point.votes |= vote, ++point.arrived;
  wait_until([&] { return point.generation != generation || point.arrived >= threads; });
  if (point.generation == generation) point = {0, generation + 1, false, point.votes};
  return point.result;
}

char* shared(Block& block, u32 address, u32 bytes, u32 alignment) {
  static char nowhere[1024];
  const bool inside = address >= SHARED_BASE && address - SHARED_BASE + bytes <= block.shared.size();
  require(inside, "shared access out of bounds");
  require(address % alignment == 0, "misaligned shared access");
  require(block.running > 0, "access to the shared memory of a block that has exited");
  return inside ? block.shared.data() + address - SHARED_BASE : nowhere;
}

Block& remote(u32 rank) {
  require(rank < current->block->cluster->blocks.size(), "no such block in the cluster");
  return current->block->cluster->blocks[rank];
}

void set_up_barrier(u32 address, u32 arrivals) { current->block->barriers[address] = {arrivals, arrivals}; }

void update_barrier(Block& block, u32 address, i64 arrivals, i64 bytes) {
  shared(block, address, 8, 8);
  require(block.barriers.count(address), "use of a barrier that is not set up");
  Barrier& barrier = block.barriers[address];
  barrier.pending -= arrivals, barrier.bytes += bytes;
  require(barrier.pending >= 0, "too many arrivals on a barrier");
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.expected, barrier.parity ^= 1;
}

void wait_on_barrier(u32 address, u32 parity) {
  require(current->block->barriers.count(address), "wait on a barrier that is not set up");
  const Barrier& state = current->block->barriers[address];
  wait_until([&] { return state.parity != parity; });
}

static void thread_main() {
  kernel();
  Thread& thread = *current;
  require(thread.stores.committed.empty() && thread.stores.open.empty(), "exit while a TMA store reads shared memory");
  thread.done = true, --thread.block->running, --thread.block->cluster->running;
}

static void start(Cluster& cluster, u32 number, const Launch& launch) {
  cluster.running = launch.cluster_blocks * launch.threads;
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) {
    Block& block = cluster.blocks.emplace_back(&cluster, number * launch.cluster_blocks + rank, rank, launch.threads);
    block.shared.assign(launch.shared_bytes, POISON);
    for (u32 index = 0; index < launch.threads; ++index) {
      Thread& thread = cluster.threads.emplace_back(&block, index);
      thread.stack.reset(new char[STACK_BYTES]);
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.get(), 0, STACK_BYTES};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, thread_main, 0);
    }
  }
}

// Gives each thread that can run one turn, but lets a random part of the warps sit out.
static bool take_turns(Cluster& cluster, std::mt19937& random, u32 held_back) {
  bool could_run = false, sits_out = false;
  for (Thread& thread : cluster.threads) {
    if (thread.index % WARP == 0) sits_out = random() % 3 == 0;
    if (held_back >> thread.index / WARPGROUP & 1) continue;
    if (thread.done || (thread.may_run && !thread.may_run())) continue;
    could_run = true;
    if (sits_out || !failure.empty()) continue;
    thread.may_run = nullptr, current = &thread;
    swapcontext(&scheduler, &thread.context);
    current = nullptr;
  }
  return could_run;
}

const char* run(Action entry, const Launch& launch) {
  std::mt19937 random(launch.seed);
  std::vector<u32> waiting(launch.blocks / launch.cluster_blocks);
  for (u32 number = 0; number < waiting.size(); ++number) waiting[number] = number;
  std::shuffle(waiting.begin(), waiting.end(), random);
  std::deque<Cluster> clusters;
  std::vector<Cluster*> resident;
  forbidden_address = launch.forbidden_address, kernel = entry, failure.clear(), in_flight.clear();
  copy_engines = launch.copy_engines;
  while (failure.empty() && (!waiting.empty() || !resident.empty() || !in_flight.empty())) {
    for (; resident.size() < launch.resident_clusters && !waiting.empty(); waiting.pop_back()) {
      resident.push_back(&clusters.emplace_back());
      start(clusters.back(), waiting.back(), launch);
    }
    bool alive = false;
    for (Cluster* cluster : resident) alive |= take_turns(*cluster, random, launch.laggards);
    if (!alive && in_flight.empty())
      for (Cluster* cluster : resident) alive |= take_turns(*cluster, random, ~launch.laggards);
    require(alive || !in_flight.empty() || run_copy_engines(true), "deadlock");
    std::vector<Action> copies = std::move(in_flight);
    in_flight.clear();
    for (Action& copy : copies) random() % 3 ? in_flight.push_back(std::move(copy)) : copy();
    std::erase_if(resident, [](Cluster* cluster) { return cluster->running == 0 && (cluster->threads.clear(), true); });
  }
  return failure.c_str();
}

}  // namespace simulator
