#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/health.hpp"

// Checks a single health report against fixed limits, for use outside a trainer.
namespace ckpt::internal {

struct HealthLimits {
  double memory = HealthOptions{}.memory_threshold;
  double temperature = HealthOptions{}.max_temperature;
  std::uint64_t disk_free = 0;
};

// Returns a message for each limit that the report exceeds.
std::vector<std::string> exceeded_limits(const HealthReport& report, const HealthLimits& limits);

// Returns a message for each reading that is unknown. Such a reading exceeds no limit, but may not be
// healthy.
std::vector<std::string> unchecked_readings(const HealthReport& report);

}  // namespace ckpt::internal
