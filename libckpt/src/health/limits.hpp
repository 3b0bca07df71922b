#pragma once

#include <string>
#include <vector>

#include "ckpt/health.hpp"

// Judges one report from outside a trainer.
namespace ckpt::internal {

struct HealthLimits {
  double memory = HealthOptions{}.memory_threshold;
  double temperature = HealthOptions{}.max_temperature;
  std::uint64_t disk_free = 0;
};

std::vector<std::string> limits_passed(const HealthReport& report, const HealthLimits& limits);

// The readings that could not be judged, which is not the same as healthy.
std::vector<std::string> limits_unchecked(const HealthReport& report);

}  // namespace ckpt::internal
