#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/health.hpp"

namespace ckpt::internal {

// Compares each GPU's memory use with its baseline, which is the use before the first start. A card that
// other jobs also use never gets back to zero.
class GpuMemoryTracker {
 public:
  using Readings = std::vector<GpuReading>;

  GpuMemoryTracker(const Readings& baseline, std::uint64_t tolerance);

  static std::string describe(const Readings& now);

  // Returns a message for each GPU that is over its baseline by more than the tolerance. The message names
  // the processes on that GPU.
  std::vector<std::string> held(const Readings& now) const;

  // Returns a message for each GPU on which the memory that is left after an exit keeps growing. It must be
  // called once before each restart.
  std::vector<std::string> leaks(const Readings& now);

 private:
  struct Usage {
    int index;
    std::uint64_t baseline;
    std::uint64_t last;
    int rises = 0;  // How many exits in a row have left more memory in use.
  };

  std::vector<Usage> usages_;
  std::uint64_t tolerance_;
};

}  // namespace ckpt::internal
