#include "health/gpu_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace ckpt::internal {
namespace {

constexpr double near_degrees = 5;

}  // namespace

double GpuRules::pause_seconds() const {
  return std::min(increments_ * options_.pause_increment_seconds, options_.max_pause_seconds);
}

std::vector<std::string> GpuRules::observe_errors(const std::vector<GpuReading>& gpus) {
  std::vector<std::string> warnings;
  for (const GpuReading& gpu : gpus) {
    if (!gpu.ecc_errors) continue;
    // The first reading only sets the baseline, because errors from before this run say nothing about its
    // state.
    const std::uint64_t before =
        std::exchange(ecc_errors_.try_emplace(gpu.index, *gpu.ecc_errors).first->second, *gpu.ecc_errors);
    if (*gpu.ecc_errors <= before) continue;
    suspect_ = fmt::format("GPU {} had uncorrected ECC errors", gpu.index);
    warnings.push_back(
        fmt::format("{} ({} new); checkpoints from now on are marked suspect, and resume passes over them",
                    suspect_, *gpu.ecc_errors - before));
  }
  return warnings;
}

std::vector<std::string> GpuRules::observe(const std::vector<GpuReading>& gpus) {
  std::vector<std::string> warnings = observe_errors(gpus);
  if (gpus.empty()) return warnings;
  const bool unknown = std::ranges::any_of(gpus, [](const GpuReading& gpu) { return !gpu.temperature; });
  if (unknown && !temperature_unknown_)
    warnings.emplace_back("a GPU's temperature is unknown, so its heat is not watched");
  temperature_unknown_ = unknown;

  const GpuReading& hottest = *std::ranges::max_element(gpus, {}, &GpuReading::temperature);
  const double temperature = hottest.temperature.value_or(0);
  if (temperature > options_.max_temperature) {
    if (increments_ == 0) {
      warnings.push_back(
          fmt::format("GPU {} is at {:.0f} C; training pauses after each step until it has cooled",
                      hottest.index, temperature));
    }
    if (increments_ == 0 || pause_seconds() < options_.max_pause_seconds) ++increments_;
  } else if (increments_ > 0) {
    --increments_;
  }
  near_limit_ = increments_ > 0 || temperature > options_.max_temperature - near_degrees;
  return warnings;
}

}  // namespace ckpt::internal
