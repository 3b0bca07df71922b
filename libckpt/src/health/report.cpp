#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/user_path.hpp"
#include "ckpt/error.hpp"
#include "ckpt/health.hpp"
#include "formats/text/units.hpp"
#include "fs/file_system.hpp"
#include "health/gpu_probe.hpp"
#include "health/host_probe.hpp"
#include "health/visible_gpus.hpp"

namespace ckpt {

using namespace internal;

namespace {

template <typename T>
std::optional<T> sum_of(const std::vector<GpuReading>& gpus, std::optional<T> GpuReading::* field) {
  if (gpus.empty()) return std::nullopt;
  T sum{};
  for (const GpuReading& gpu : gpus) {
    const std::optional<T>& value = gpu.*field;
    if (!value) return std::nullopt;
    sum += *value;
  }
  return sum;
}

std::string format_usage(std::optional<std::uint64_t> used, std::optional<std::uint64_t> total) {
  if (!used || !total) return "unknown";
  return fmt::format("{} of {}", format_size(*used), format_size(*total));
}

std::string hottest(const std::vector<GpuReading>& gpus) {
  if (!sum_of(gpus, &GpuReading::temperature)) return "temperature unknown";
  const GpuReading& gpu = *std::ranges::max_element(gpus, {}, &GpuReading::temperature);
  return fmt::format("{}{:.0f} C", gpus.size() > 1 ? "up to " : "", gpu.temperature.value_or(0));
}

}  // namespace

HealthReport read_health(const std::filesystem::path& directory) {
  // Programs poll this, so a warning about the path is left to whatever opens the run.
  const Path disk = path_to_read(directory, Log::silent());
  const GpuProbe probe;
  HealthReport report{.no_gpu_reason = probe.problem(), .host = HostProbe().read()};
  for (const int index : visible_gpus(probe.uuids())) report.gpus.push_back(probe.read(index));
  if (report.gpus.empty() && report.no_gpu_reason.empty())
    report.no_gpu_reason = "CUDA_VISIBLE_DEVICES leaves none";
  report.gpu_memory_total = sum_of(report.gpus, &GpuReading::memory_total);
  report.gpu_memory_used = sum_of(report.gpus, &GpuReading::memory_used);
  if (const auto load = sum_of(report.gpus, &GpuReading::load)) {
    report.gpu_mean_load = *load / static_cast<double>(report.gpus.size());
  }
  try {
    report.host.disk_free = real_file_system().free_bytes(disk);
  } catch (const Error&) {
    // Ignored: the reading is unknown.
  }
  return report;
}

std::string HealthReport::summary() const {
  std::string line = "no GPU";
  if (!gpus.empty()) {
    line =
        fmt::format("{} GPU{}: memory {}, load {}, {}", gpus.size(), gpus.size() == 1 ? "" : "s",
                    format_usage(gpu_memory_used, gpu_memory_total),
                    gpu_mean_load ? fmt::format("{:.0f}%", 100 * *gpu_mean_load) : "unknown", hottest(gpus));
  }
  line += " | RAM " + format_usage(host.memory_used, host.memory_total);
  if (host.cgroup_limit) line += " | cgroup " + format_usage(host.cgroup_used, host.cgroup_limit);
  return line + " | disk " + (host.disk_free ? format_size(*host.disk_free) + " free" : "unknown");
}

}  // namespace ckpt
