#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/health.hpp"

namespace ckpt::internal {

// What heat and memory errors call for. Pure: it is given one check's readings at a time.
class GpuRules {
 public:
  explicit GpuRules(const HealthOptions& options) : options_(options) {}

  // Returns what is news, for the log.
  std::vector<std::string> observe(const std::vector<GpuReading>& gpus);

  // Only the part about memory errors, for a look between checks.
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
