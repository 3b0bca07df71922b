#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/health.hpp"
#include "health/nvml_api.hpp"

namespace ckpt::internal {

// Reads GPUs through NVML, if this machine has it. A query that fails leaves its reading unknown. Several
// threads may use a probe at once.
class GpuProbe {
 public:
  GpuProbe();
  GpuProbe(const GpuProbe&) = delete;
  GpuProbe& operator=(const GpuProbe&) = delete;
  ~GpuProbe();

  // Says why there are no GPUs to read. It is empty if there are some.
  const std::string& problem() const { return problem_; }

  // These three identify a GPU by NVML's index.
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
