// Shares work among threads on a machine where other processes interrupt them.
//
// Work is one or two *lanes*. A lane is a chain of stages, and a stage is a number of tasks that
// may run in any order. A stage ends when its tasks are done, whichever threads did them. So
// there is no barrier: a thread that the system has stopped holds up its own task alone, and the
// others go on in the second lane.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace team {

constexpr long SPINS = 4000;  // some 100 us. After that, whoever we wait for has lost its core.
constexpr std::chrono::microseconds NAP{30};

// A stage's number and a count within that stage, as one atomic word on a cache line of its own.
struct alignas(64) Counter {
  std::atomic<long> word{0};
  static long of(long stage, long count) { return stage << 32 | count; }
  static long stage(long word) { return word >> 32; }
  static long count(long word) { return word & 0xFFFFFFFF; }
};

// Each thread starts on a share of neighbouring tasks, so that it can prefetch for its next one.
class Lane {
 public:
  explicit Lane(long threads) : shares_(threads) {}

  long stage() const { return Counter::stage(done_.word.load()); }

  // Does tasks of `stage`, which has `tasks`, until all are taken. Returns whether it did any.
  template <class Work>
  bool help(long stage, long tasks, long thread, Work work) {
    long shares = shares_.size(), did = 0;
    for (long i = 0; i < shares; i++) {
      long share = (thread + i) % shares, first = tasks * share / shares;
      long size = tasks * (share + 1) / shares - first;
      for (long task; (task = claim(shares_[share], stage, size)) >= 0; did++) work(first + task);
    }
    if (did && Counter::count(done_.word += did) == tasks) done_.word = Counter::of(stage + 1, 0);
    return did;
  }

 private:
  // The next task of a share, or -1. A thread that wakes in a stage that is over gets none.
  static long claim(Counter& share, long stage, long size) {
    for (long seen = share.word.load(); Counter::stage(seen) <= stage;) {
      long next = Counter::stage(seen) == stage ? Counter::count(seen) : 0;
      if (next == size) break;
      if (share.word.compare_exchange_weak(seen, Counter::of(stage, next + 1))) return next;
    }
    return -1;
  }

  Counter done_;
  std::vector<Counter> shares_;
};

// Calls `work(lane, stage, task)` for all. `tasks(lane, stage)` counts them, and is never zero.
template <class Tasks, class Work>
void run(long lane_count, long stages, long threads, Tasks tasks, Work work) {
  Lane lanes[] = {Lane(threads), Lane(threads)};
#pragma omp parallel num_threads(threads)
  {
    long thread = omp_get_thread_num(), home = thread % lane_count;
    for (long idle = 0, open = 1; open;) {
      bool worked = open = false;
      for (long i = 0; i < lane_count && !worked; i++) {
        long lane = (home + i) % lane_count, stage = lanes[lane].stage();
        if (stage == stages) continue;
        open = true;
        worked = lanes[lane].help(stage, tasks(lane, stage), thread,
                                  [&](long task) { work(lane, stage, task); });
      }
      idle = worked ? 0 : idle + 1;
      if (idle > SPINS) {
        std::this_thread::sleep_for(NAP);  // The system may now give our core to that thread.
      } else if (idle) {
        _mm_pause();
      }
    }
  }
}

// Calls `work(task)` for one stage of `tasks`.
template <class Work>
void each(long tasks, long threads, Work work) {
  if (!tasks) return;
  run(
      1, 1, tasks > 1 ? threads : 1, [&](long, long) { return tasks; },
      [&](long, long, long task) { work(task); });
}

}  // namespace team
