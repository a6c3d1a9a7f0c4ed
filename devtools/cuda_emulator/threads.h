// A GPU's threads as coroutines on one CPU thread, with the barriers and collectives that join
// them.
//
// A warp is picked at random, and runs until it must wait for another. Its lanes run one after the
// other, up to their next collective. So threads drift as far apart as their barriers allow.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

struct dim3 {
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr size_t SHARED_BASE = 1024, STACK_BYTES = 1 << 16;

// Threads wait for `generation` to change.
struct Barrier {
  int arrived = 0, expected = 0;
  unsigned generation = 0;
  int awaited_bytes = 0;
  bool votes = false, last_votes = false;
};

// Asynchronous work is done as late as it may be: when something waits for it.
struct Pending {
  std::deque<std::function<void()>> work;
  std::deque<size_t> group_ends;
  size_t done = 0;

  void commit() { group_ends.push_back(done + work.size()); }
  void finish_up_to(size_t end) {
    for (; done < end; done++, work.pop_front()) work.front()();
  }
  void wait(size_t groups_left) {
    for (; group_ends.size() > groups_left; group_ends.pop_front())
      finish_up_to(group_ends.front());
  }
};

struct Block {
  dim3 index;
  std::vector<unsigned char> shared;
  std::map<unsigned, Barrier> named_barriers, mbarriers;
  size_t threads;
};

struct Warp {
  Barrier barrier;
  const char* collective;
  void* lanes[32];
};

struct Thread {
  Block* block;
  Warp* warp;
  unsigned index;
  ucontext_t start;
  jmp_buf resume;
  bool started = false, finished = false;
  const unsigned* waits_on = nullptr;  // until this differs from `seen`
  unsigned seen = 0;
  Pending copies, products;
  size_t awaited_copies = 0;  // an mbarrier waits for those up to here

  bool can_run() const { return !finished && (!waits_on || *waits_on != seen); }
};

inline Thread* current;
inline jmp_buf scheduler;
inline std::string fault;
inline std::function<void()> kernel;

[[noreturn]] inline void fail(const std::string& what) {
  fault = what + " in thread " + std::to_string(threadIdx.x) + " of program " +
          std::to_string(blockIdx.x);
  _longjmp(scheduler, 1);
}

inline void wait_for_change(const unsigned* word) {
  current->waits_on = word;
  current->seen = *word;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// Returns whether the barrier has opened.
inline bool arrive(Barrier& barrier, int arrivals = 1) {
  barrier.arrived += arrivals;
  if (barrier.arrived < barrier.expected || barrier.awaited_bytes != 0) return false;
  barrier.arrived = 0;
  barrier.generation++;
  return true;
}

// Each lane brings its own `T`. When all have, `combine` is called once, with a pointer to each.
template <class T, class Combine>
void collective(const char* name, T& own, Combine combine) {
  Warp& warp = *current->warp;
  if (warp.barrier.arrived > 0 && warp.collective != name)
    fail(std::string("lanes diverge at ") + name);
  warp.collective = name;
  warp.lanes[threadIdx.x % 32] = &own;
  warp.barrier.expected = 32;
  if (arrive(warp.barrier)) {
    combine(reinterpret_cast<T**>(warp.lanes));
  } else {
    wait_for_change(&warp.barrier.generation);
  }
}

inline void begin_thread() {
  kernel();
  current->finished = true;
  _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void run_until_it_waits(Thread& thread) {
  current = &thread;
  threadIdx = {thread.index, 0, 0};
  blockIdx = thread.block->index;
  thread.waits_on = nullptr;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  setcontext(&thread.start);
}

// Runs programs that are resident together. Shared memory starts as NaN.
inline void run_programs(const std::vector<dim3>& indices, size_t threads_each, size_t shared_bytes,
                         std::mt19937& random) {
  const size_t count = indices.size() * threads_each;
  std::vector<Block> blocks;
  for (dim3 index : indices) {
    blocks.push_back({index,
                      std::vector<unsigned char>(SHARED_BASE + shared_bytes, 0xFF),
                      {},
                      {},
                      threads_each});
  }
  std::vector<Warp> warps(count / 32);
  std::vector<Thread> threads(count);
  static char* stacks =
      static_cast<char*>(mmap(nullptr, STACK_BYTES << 16, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  for (size_t i = 0; i < count; i++) {
    Thread& thread = threads[i];
    thread.block = &blocks[i / threads_each];
    thread.warp = &warps[i / 32];
    thread.index = i % threads_each;
    getcontext(&thread.start);
    thread.start.uc_stack = {stacks + i * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&thread.start, begin_thread, 0);
  }

  while (fault.empty()) {
    bool progress = false;
    const size_t first = random();
    for (size_t w = 0; w < warps.size() && !progress; w++) {
      Thread* lanes = &threads[(first + w) % warps.size() * 32];
      const unsigned order = random() % 2 * 31;
      for (bool again = true; again && fault.empty(); progress |= again) {
        again = false;
        for (unsigned lane = 0; lane < 32 && fault.empty(); lane++) {
          if (lanes[lane ^ order].can_run()) run_until_it_waits(lanes[lane ^ order]), again = true;
        }
      }
    }
    for (size_t i = 0; i < count && (!progress || first % 4 == 0); i++) {  // memory answers
      current = &threads[i];
      if (current->copies.done >= current->awaited_copies) continue;
      current->copies.finish_up_to(current->awaited_copies);
      progress = true;
    }
    if (progress) continue;
    for (const Thread& thread : threads) {
      if (!thread.finished)
        fault = "a deadlock, with thread " + std::to_string(thread.index) + " in it";
    }
    return;
  }
}

}  // namespace emulator
