#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/health.hpp"
#include "health/nvml_api.hpp"

namespace ckpt::internal {

// NVML, if this machine has it. Safe for many threads. A query that fails gives "unknown".
class GpuProbe {
 public:
  GpuProbe();
  GpuProbe(const GpuProbe&) = delete;
  GpuProbe& operator=(const GpuProbe&) = delete;
  ~GpuProbe();

  // Why there are no GPUs to read; empty if there are.
  const std::string& problem() const { return problem_; }

  // By NVML's index.
  const std::vector<std::optional<std::string>>& uuids() const { return uuids_; }
  GpuReading read(int index) const;
  std::optional<nvml::Memory> memory(int index) const;

 private:
  nvml::Functions api_;
  bool initialized_ = false;
  std::string problem_;
  std::vector<nvml::Handle> handles_;
  std::vector<std::optional<std::string>> uuids_;
};

}  // namespace ckpt::internal
