#pragma once

#include <pthread.h>
#include <sched.h>

#include <cstddef>
#include <functional>

namespace ckpt::internal {

// Returns `wanted` if it is positive. Otherwise returns one for each core that this process may use and has a
// share in, but at most 32, which are enough to saturate the memory.
std::size_t worker_count(int wanted = 0);

// In a virtual machine, the kernel tends to start a new thread on its creator's core although others are
// idle, and migrates it only milliseconds later. The creator constructs this object, and move_away() moves
// the new thread to another core at once.
class CoreInUse {
 public:
  void move_away(pthread_t thread = pthread_self()) const;

 private:
  int core_ = sched_getcpu();
};

// Runs `help` on `count` new threads, or on as many as can be started, and `lead` on this one, with their
// number. Returns once all have ended. Neither function may throw.
void run_with_helpers(std::size_t count, const std::function<void(std::size_t helper)>& help,
                      const std::function<void(std::size_t helpers)>& lead);

// Runs jobs 0 to count-1, in about that order, on this thread and up to workers-1 more. After the first
// exception no new job starts, and that exception is rethrown here. No thread outlives the call, so the
// process can safely fork afterwards.
void parallel_for(std::size_t count, std::size_t workers,
                  const std::function<void(std::size_t job, std::size_t worker)>& run);

}  // namespace ckpt::internal
