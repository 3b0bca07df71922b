#include "supervise/gpu_memory_tracker.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/processes.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

// A leak takes two rises of some size. One rise may be another job that has started, and the driver's own use
// varies by a few MiB.
constexpr int rises_of_a_leak = 2;
constexpr std::uint64_t min_rise_bytes = std::uint64_t{16} << 20;

const GpuReading* reading_of(const GpuMemoryTracker::Readings& readings, int index) {
  const auto found = std::ranges::find(readings, index, &GpuReading::index);
  return found == readings.end() || !found->memory_used ? nullptr : &*found;
}

std::string holders_of(const GpuReading& gpu) {
  std::vector<std::string> names;
  for (const GpuProcess& process : gpu.processes.value_or(std::vector<GpuProcess>{})) {
    names.push_back(fmt::format("{}{}", describe_process(process.pid),
                                process.memory_used ? " with " + format_size(*process.memory_used) : ""));
  }
  return names.empty() ? "the driver names no process" : fmt::format("held by {}", fmt::join(names, ", "));
}

}  // namespace

GpuMemoryTracker::GpuMemoryTracker(const Readings& baseline, std::uint64_t tolerance)
    : tolerance_(tolerance) {
  for (const GpuReading& gpu : baseline) {
    if (gpu.memory_used) usages_.push_back({gpu.index, *gpu.memory_used, *gpu.memory_used});
  }
}

std::string GpuMemoryTracker::describe(const Readings& now) {
  std::vector<std::string> parts;
  for (const GpuReading& gpu : now)
    parts.push_back(
        fmt::format("GPU {}: {}", gpu.index, gpu.memory_used ? format_size(*gpu.memory_used) : "unknown"));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<std::string> GpuMemoryTracker::held(const Readings& now) const {
  std::vector<std::string> lines;
  for (const Usage& usage : usages_) {
    const GpuReading* gpu = reading_of(now, usage.index);
    if (!gpu || *gpu->memory_used <= usage.baseline || *gpu->memory_used - usage.baseline <= tolerance_)
      continue;
    lines.push_back(fmt::format("GPU {} is still {} over its baseline; {}", usage.index,
                                format_size(*gpu->memory_used - usage.baseline), holders_of(*gpu)));
  }
  return lines;
}

std::vector<std::string> GpuMemoryTracker::leaks(const Readings& now) {
  std::vector<std::string> lines;
  for (Usage& usage : usages_) {
    const GpuReading* gpu = reading_of(now, usage.index);
    if (!gpu) continue;
    const std::uint64_t used = *gpu->memory_used;
    usage.rises = used >= std::exchange(usage.last, used) + min_rise_bytes ? usage.rises + 1 : 0;
    if (usage.rises < rises_of_a_leak || used <= usage.baseline) continue;
    lines.push_back(
        fmt::format("GPU {} has kept more after each of the last {} exits, and is {} over its baseline; {}",
                    usage.index, usage.rises, format_size(used - usage.baseline), holders_of(*gpu)));
  }
  return lines;
}

}  // namespace ckpt::internal
