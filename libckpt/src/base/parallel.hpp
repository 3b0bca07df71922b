#pragma once

#include <cstddef>
#include <functional>

namespace ckpt::internal {

// `wanted`, or for 0 one per core that this process may use, at most 8.
std::size_t worker_count(int wanted = 0);

// Runs jobs 0 to count-1, in about that order, on this thread and up to workers-1 more. After the first
// exception no new job starts, and it is thrown here. No thread outlives the call, which keeps fork safe.
void parallel_for(std::size_t count, std::size_t workers,
                  const std::function<void(std::size_t job, std::size_t worker)>& run);

}  // namespace ckpt::internal
