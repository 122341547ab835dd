// This file holds the thread pool for compilers that have no OpenMP, such as Apple's clang.
#ifndef _OPENMP

#include "threads.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace {

using Work = std::function<void(int64_t)>;

// A decode step is hundreds of short kernels, and waking a thread that sleeps takes longer than
// most of them. So a helper looks for work for this long before it sleeps.
constexpr std::chrono::microseconds kSpin{500};

// A Helper is a thread that runs one piece of work at a time.
class Helper {
 public:
  explicit Helper(int64_t index) {
    std::thread([this, index] {
      for (;;) {
        (*next_work())(index);
        work_.store(nullptr);
      }
    }).detach();
  }

  void start(const Work& work) {
    const std::lock_guard<std::mutex> lock(mutex_);
    work_.store(&work);
    has_work_.notify_one();
  }

  void finish() const {
    while (work_.load()) std::this_thread::yield();
  }

 private:
  const Work* next_work() {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (std::chrono::steady_clock::now() < deadline) {
      if (const Work* work = work_.load()) return work;
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(mutex_);
    has_work_.wait(lock, [this] { return work_.load() != nullptr; });
    return work_.load();
  }

  std::atomic<const Work*> work_{nullptr};
  std::mutex mutex_;
  std::condition_variable has_work_;
};

struct Pool {
  const pid_t process = getpid();
  std::mutex in_use;  // callers on different threads take turns
  std::deque<Helper> helpers;
};

// Returns this process's pool. A fork has none of its parent's threads, so it makes another.
// No pool is ever freed, because its threads run until the process ends.
Pool& own_pool() {
  static std::atomic<Pool*> current{new Pool};
  Pool* pool = current.load();
  if (pool->process != getpid()) current.store(pool = new Pool);
  return *pool;
}

}  // namespace

void run_on_pool(int64_t threads, const Work& work) {
  if (threads == 1) return work(0);
  Pool& pool = own_pool();
  const std::lock_guard<std::mutex> lock(pool.in_use);
  while (int64_t(pool.helpers.size()) < threads - 1) pool.helpers.emplace_back(pool.helpers.size() + 1);
  for (int64_t i = 0; i < threads - 1; ++i) pool.helpers[i].start(work);
  work(0);
  for (int64_t i = 0; i < threads - 1; ++i) pool.helpers[i].finish();
}

#endif
