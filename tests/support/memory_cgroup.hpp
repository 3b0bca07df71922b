#pragma once

#include <unistd.h>

#include "base/cgroup.hpp"
#include "support/basics.hpp"

// A real memory limit, below this process's own cgroup. Skips the test where one can't be made.
class MemoryCgroup {
 public:
  explicit MemoryCgroup(std::uint64_t mebibytes) {
    const auto own = ckpt::internal::find_cgroup("memory", read_text("/proc/self/cgroup"),
                                                 read_text("/proc/self/mountinfo"));
    std::error_code error;
    if (!own.folders.empty()) {
      // In version 2, only the root can have both processes and children with controllers.
      path =
          (own.is_v2 ? own.folders.back() : own.folders.front()) / ("ckpt-test-" + std::to_string(getpid()));
      fs::create_directory(path, error);
    }
    const fs::path limit = path / (own.is_v2 ? "memory.max" : "memory.limit_in_bytes");
    if (path.empty() || !fs::exists(limit)) {
      fs::remove(path, error);
      SKIP("this needs root and a writable memory cgroup");
    }
    std::ofstream(limit) << (mebibytes << 20);
    std::ofstream(path / (own.is_v2 ? "memory.swap.max" : "memory.swappiness")) << 0;
  }
  MemoryCgroup(const MemoryCgroup&) = delete;
  MemoryCgroup& operator=(const MemoryCgroup&) = delete;
  ~MemoryCgroup() { rmdir(path.c_str()); }

  void join() const { std::ofstream(path / "cgroup.procs") << getpid(); }

  fs::path path;
};
