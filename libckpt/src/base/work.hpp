#pragma once

#include <atomic>
#include <cstdint>

namespace ckpt::internal {

// These count up whenever this process gets further with a checkpoint's bytes. The heartbeat reports them, so
// that a slow save, resume or upload is not taken for a hang.
struct WorkCounts {
  std::atomic<std::int64_t> disk = 0;
  std::atomic<std::int64_t> mirror = 0;
  std::atomic<std::int64_t> dropped_batches = 0;  // No step finishes while a loader skips a window.
};

WorkCounts& work_counts();

}  // namespace ckpt::internal
