#include "base/parallel.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <latch>
#include <mutex>
#include <thread>
#include <vector>

#include "base/host.hpp"

namespace ckpt::internal {

std::size_t worker_count(int wanted) {
  if (wanted > 0) return static_cast<std::size_t>(wanted);
  static const std::size_t share = share_of_cores(static_cast<std::size_t>(sysconf(_SC_NPROCESSORS_CONF)));
  // With two threads, one can work while the other waits for the disk.
  return std::min(allowed_cores(), std::clamp<std::size_t>(share, 2, 32));
}

// Removing the core from the thread's affinity mask makes the kernel migrate the thread. Restoring the mask
// does not move it back.
void CoreInUse::move_away(pthread_t thread) const {
  cpu_set_t all;
  if (core_ < 0 || sched_getaffinity(0, sizeof all, &all) != 0) return;
  cpu_set_t others = all;
  CPU_CLR(core_, &others);
  if (pthread_setaffinity_np(thread, sizeof others, &others) == 0)
    pthread_setaffinity_np(thread, sizeof all, &all);
}

void run_with_helpers(std::size_t count, const std::function<void(std::size_t)>& help,
                      const std::function<void(std::size_t)>& lead) {
  if (count == 0) return lead(0);
  const std::size_t cores = allowed_cores();
  // No helper ends before it has been moved: a call for a thread that has ended would move the caller
  // instead.
  std::latch all_started(1);
  std::vector<std::jthread> threads;
  try {
    while (threads.size() < count) {
      threads.emplace_back([&, helper = threads.size()] {
        help(helper);
        all_started.wait();
      });
      if (threads.size() % cores != 0) CoreInUse().move_away(threads.back().native_handle());
    }
  } catch (const std::exception&) {
    // Ignored: if no more threads can be started, those that exist do all the work.
  }
  all_started.count_down();
  lead(threads.size());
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
  run_with_helpers(
      std::max<std::size_t>(std::min(workers, count), 1) - 1, [&](std::size_t helper) { work(helper + 1); },
      [&](std::size_t /*helpers*/) { work(0); });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ckpt::internal
