#pragma once

#include <cstddef>
#include <functional>

namespace ckpt::internal {

// Returns `wanted` if it is positive. Otherwise returns the number of cores that this process may use, but at
// most 8.
std::size_t worker_count(int wanted = 0);

// Runs jobs 0 to count-1, in about that order, on this thread and up to workers-1 more. After the first
// exception no new job starts, and that exception is rethrown here. No thread outlives the call, so the
// process can safely fork afterwards.
void parallel_for(std::size_t count, std::size_t workers,
                  const std::function<void(std::size_t job, std::size_t worker)>& run);

}  // namespace ckpt::internal
