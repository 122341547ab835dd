// This header shares a loop among threads: OpenMP's, or a pool of our own where there is no OpenMP.
// No result depends on which thread takes a task.
#pragma once

#include <algorithm>
#include <cstdint>

enum class Schedule {
  kBlocks,     // each thread takes one block of consecutive tasks
  kInTurn,     // the threads take the tasks in turn
  kDynamic,    // a thread takes the next task when it is free
  kShrinking,  // as kDynamic, but many tasks at a time at first
};

#ifdef _OPENMP

// Calls body(task) for each task in [0, count).
template <Schedule kSchedule = Schedule::kBlocks, class Body>
void parallel_for(int64_t threads, int64_t count, Body body) {
  if constexpr (kSchedule == Schedule::kBlocks) {
#pragma omp parallel for num_threads(threads) firstprivate(body) schedule(static)
    for (int64_t task = 0; task < count; ++task) body(task);
  } else if constexpr (kSchedule == Schedule::kInTurn) {
#pragma omp parallel for num_threads(threads) firstprivate(body) schedule(static, 1)
    for (int64_t task = 0; task < count; ++task) body(task);
  } else if constexpr (kSchedule == Schedule::kDynamic) {
#pragma omp parallel for num_threads(threads) firstprivate(body) schedule(dynamic)
    for (int64_t task = 0; task < count; ++task) body(task);
  } else {
#pragma omp parallel for num_threads(threads) firstprivate(body) schedule(guided)
    for (int64_t task = 0; task < count; ++task) body(task);
  }
}

#else

#include <atomic>
#include <functional>

// Calls work(index) on `threads` threads at once, and waits for them. The caller's index is 0.
void run_on_pool(int64_t threads, const std::function<void(int64_t)>& work);

template <Schedule kSchedule = Schedule::kBlocks, class Body>
void parallel_for(int64_t threads, int64_t count, Body body) {
  threads = std::max<int64_t>(1, std::min(threads, count));
  std::atomic<int64_t> next{0};
  run_on_pool(threads, [&](int64_t index) {
    const Body own = body;
    if constexpr (kSchedule == Schedule::kBlocks) {
      const int64_t end = count * (index + 1) / threads;
      for (int64_t task = count * index / threads; task < end; ++task) own(task);
    } else if constexpr (kSchedule == Schedule::kInTurn) {
      for (int64_t task = index; task < count; task += threads) own(task);
    } else {
      const int64_t share = kSchedule == Schedule::kShrinking ? 2 * threads : count + 1;
      for (int64_t first = next.load(); first < count; first = next.load()) {
        const int64_t end = first + 1 + (count - first) / share;
        if (next.compare_exchange_weak(first, end))
          for (int64_t task = first; task < end; ++task) own(task);
      }
    }
  });
}

#endif
