#include "base/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace ckpt::internal {

std::size_t worker_count(int wanted) {
  if (wanted > 0) return static_cast<std::size_t>(wanted);
  cpu_set_t cores;
  const int usable = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 8;
  return static_cast<std::size_t>(std::clamp(usable, 1, 8));
}

void parallel_for(std::size_t count, std::size_t workers,
                  const std::function<void(std::size_t, std::size_t)>& run) {
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto work = [&](std::size_t worker) {
    try {
      for (std::size_t job = next++; job < count; job = next++) run(job, worker);
    } catch (...) {
      next = count;
      const std::scoped_lock guard(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;
    try {
      for (std::size_t worker = 1; worker < std::min(workers, count); ++worker)
        threads.emplace_back(work, worker);
    } catch (const std::system_error&) {
      // Ignored: if no more threads can be started, those that exist do all the jobs.
    }
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ckpt::internal
