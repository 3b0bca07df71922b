#include "supervise/gpu_memory_tracker.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/processes.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

// A leak takes two rises of some size. One rise may be another job that has started, and the driver's own use
// varies by a few MiB.
constexpr int rises_of_a_leak = 2;
constexpr std::uint64_t min_rise_bytes = std::uint64_t{16} << 20;

// On Grace Hopper and its successors the kernel may keep page cache in the GPU's memory, and NVML counts that
// as used. There, only what processes hold is counted.
std::optional<std::uint64_t> held_on(const GpuReading& gpu) {
  const std::string name = gpu.name.value_or("");
  const auto is_named = [&](const char* model) { return name.find(model) != std::string::npos; };
  if (!gpu.processes || std::ranges::none_of(std::array{"GH200", "GB200", "GB300"}, is_named))
    return gpu.memory_used;
  std::uint64_t sum = 0;
  for (const GpuProcess& process : *gpu.processes) sum += process.memory_used.value_or(0);
  return sum;
}

const GpuReading* reading_of(const GpuMemoryTracker::Readings& readings, int index) {
  const auto found = std::ranges::find(readings, index, &GpuReading::index);
  return found == readings.end() || !held_on(*found) ? nullptr : &*found;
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
    if (const auto used = held_on(gpu)) usages_.push_back({gpu.index, *used, *used});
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
    const std::uint64_t used = gpu ? *held_on(*gpu) : 0;
    if (used <= usage.baseline || used - usage.baseline <= tolerance_) continue;
    lines.push_back(fmt::format("GPU {} is still {} over its baseline; {}", usage.index,
                                format_size(used - usage.baseline), holders_of(*gpu)));
  }
  return lines;
}

std::vector<std::string> GpuMemoryTracker::leaks(const Readings& now) {
  std::vector<std::string> lines;
  for (Usage& usage : usages_) {
    const GpuReading* gpu = reading_of(now, usage.index);
    if (!gpu) continue;
    const std::uint64_t used = *held_on(*gpu);
    usage.rises = used >= std::exchange(usage.last, used) + min_rise_bytes ? usage.rises + 1 : 0;
    if (usage.rises < rises_of_a_leak || used <= usage.baseline) continue;
    lines.push_back(
        fmt::format("GPU {} has kept more after each of the last {} exits, and is {} over its baseline; {}",
                    usage.index, usage.rises, format_size(used - usage.baseline), holders_of(*gpu)));
  }
  return lines;
}

}  // namespace ckpt::internal
