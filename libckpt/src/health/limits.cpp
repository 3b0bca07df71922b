#include "health/limits.hpp"

#include <fmt/format.h>

#include <optional>
#include <string_view>

#include "formats/text/units.hpp"

namespace ckpt::internal {

std::vector<std::string> exceeded_limits(const HealthReport& report, const HealthLimits& limits) {
  std::vector<std::string> problems;
  const auto check_memory = [&](std::string_view pool, std::optional<std::uint64_t> used,
                                std::optional<std::uint64_t> total) {
    if (!used || !total || *total == 0) return;
    const double fraction = static_cast<double>(*used) / static_cast<double>(*total);
    if (fraction > limits.memory)
      problems.push_back(
          fmt::format("{} memory is at {:.1f}%, over {:g}%", pool, 100 * fraction, 100 * limits.memory));
  };
  for (const GpuReading& gpu : report.gpus) {
    const std::string name = fmt::format("GPU {}", gpu.index);
    check_memory(name, gpu.memory_used, gpu.memory_total);
    if (gpu.temperature > limits.temperature) {
      problems.push_back(fmt::format("{} is at {:.0f} C, over {:g} C", name, gpu.temperature.value_or(0),
                                     limits.temperature));
    }
    if (gpu.thermal_slowdown.value_or(false)) problems.push_back(name + " is slowed by heat");
    if (gpu.ecc_errors > 0U)
      problems.push_back(fmt::format("{} has {} uncorrected ECC errors", name, gpu.ecc_errors.value_or(0)));
  }
  check_memory("cgroup", report.host.cgroup_used, report.host.cgroup_limit);
  check_memory("host", report.host.memory_used, report.host.memory_total);
  if (report.host.disk_free && *report.host.disk_free < limits.disk_free) {
    problems.push_back(fmt::format("the disk has {} free, under {}", format_size(*report.host.disk_free),
                                   format_size(limits.disk_free)));
  }
  return problems;
}

std::vector<std::string> unchecked_readings(const HealthReport& report) {
  std::vector<std::string> unknown;
  const auto note = [&](bool known, const std::string& what) {
    if (!known) unknown.push_back(what + " is unknown, and was not checked");
  };
  for (const GpuReading& gpu : report.gpus) {
    note(gpu.memory_used.has_value(), fmt::format("the memory of GPU {}", gpu.index));
    note(gpu.temperature.has_value(), fmt::format("the temperature of GPU {}", gpu.index));
  }
  note(report.host.memory_used.has_value(), "host memory");
  note(!report.host.cgroup_limit || report.host.cgroup_used, "the cgroup's memory");
  note(report.host.disk_free.has_value(), "free disk");
  return unknown;
}

}  // namespace ckpt::internal
