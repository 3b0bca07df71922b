#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ckpt/health.hpp"

namespace ckpt::internal {

// Decides how long training pauses for heat, and whether ECC errors make checkpoints suspect. It does no I/O:
// the caller gives it the readings of one check at a time.
class GpuRules {
 public:
  explicit GpuRules(const HealthOptions& options) : options_(options) {}

  // Returns a warning for each problem that is new since the last call.
  std::vector<std::string> observe(const std::vector<GpuReading>& gpus);

  // Does the same for ECC errors only. It may be called between checks, because it leaves the pause as it is.
  std::vector<std::string> observe_errors(const std::vector<GpuReading>& gpus);

  double pause_seconds() const;
  const std::string& suspect() const { return suspect_; }
  bool is_near_limit() const { return near_limit_; }

 private:
  const HealthOptions& options_;
  int increments_ = 0;
  bool near_limit_ = false;
  bool temperature_unknown_ = false;
  std::map<int, std::uint64_t> ecc_errors_;
  std::string suspect_;
};

}  // namespace ckpt::internal
