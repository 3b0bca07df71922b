#pragma once

#include <string>
#include <vector>

#include "ckpt/health.hpp"

namespace ckpt::internal {

// Compares each GPU's memory with what it was before the first start. A shared card never gets back to zero.
class GpuMemoryTracker {
 public:
  using Readings = std::vector<GpuReading>;

  GpuMemoryTracker(const Readings& baseline, std::uint64_t tolerance);

  static std::string describe(const Readings& now);

  // A line for each GPU that is over its baseline, with the processes on it.
  std::vector<std::string> held(const Readings& now) const;

  // Once before each restart. A line for each GPU on which what stays behind keeps growing.
  std::vector<std::string> leaks(const Readings& now);

 private:
  struct Usage {
    int index;
    std::uint64_t baseline;
    std::uint64_t last;
    int rises = 0;  // in a row
  };

  std::vector<Usage> usages_;
  std::uint64_t tolerance_;
};

}  // namespace ckpt::internal
