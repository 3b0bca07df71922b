#pragma once

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ckpt {

struct HealthOptions {
  bool enabled = true;  // everything below but `signals`

  double memory_threshold = 0.90;   // of what this process can have
  double memory_hysteresis = 0.05;  // an alarm ends this far under the threshold...
  double cooldown_seconds = 300;    // ...once memory has stayed there this long
  std::int64_t cooldown_steps = 5;  // between snapshots, unless the next step would be the last
  std::int64_t trend_steps = 64;    // how far ahead a trend is believed; 0 switches trends off
  std::int64_t retry_steps = 2;     // this many steps in a row with allocator retries; 0 switches it off
  bool shrink_micro_batch = true;
  double memory_interval_seconds = 0.005;  // faster steps share one reading

  double probe_interval_seconds = 60;  // temperature, ECC errors, disk; a tenth of it near a limit
  double max_temperature = 85;         // Celsius
  double pause_increment_seconds = 0.1;
  double max_pause_seconds = 2;

  // Each asks for a snapshot and a stop. Earlier handlers still run, and are put back at the end.
  std::vector<int> signals{SIGTERM, SIGUSR1};
};

// In the readings, an empty optional is "unknown", and sizes are in bytes.

struct GpuProcess {
  std::int64_t pid = 0;
  std::optional<std::uint64_t> memory_used{};
};

struct GpuReading {
  int index = 0;  // as nvidia-smi counts
  std::optional<std::string> name{};
  std::optional<std::string> uuid{};
  std::optional<std::uint64_t> memory_total{};
  std::optional<std::uint64_t> memory_used{};  // allocators' caches included
  std::optional<double> load{};                // 0 to 1
  std::optional<double> temperature{};         // Celsius
  std::optional<bool> thermal_slowdown{};
  std::optional<std::uint64_t> ecc_errors{};  // uncorrected, since the driver was loaded
  std::optional<std::vector<GpuProcess>> processes{};
};

// Page cache that can be reclaimed does not count as used.
struct HostReading {
  std::optional<std::uint64_t> memory_total{};
  std::optional<std::uint64_t> memory_used{};
  std::optional<std::uint64_t> memory_available{};
  std::optional<std::uint64_t> cgroup_limit{};  // of the ancestor with the least room; empty if none has one
  std::optional<std::uint64_t> cgroup_used{};
  std::optional<std::uint64_t> disk_free{};
};

struct HealthReport {
  std::vector<GpuReading> gpus{};  // those that CUDA_VISIBLE_DEVICES leaves, in its order
  std::string no_gpu_reason{};
  HostReading host{};

  // Unknown if any GPU's reading is.
  std::optional<std::uint64_t> gpu_memory_total{};
  std::optional<std::uint64_t> gpu_memory_used{};
  std::optional<double> gpu_mean_load{};

  std::string summary() const;  // one line, for a training log
};

// The disk is the one that holds `directory`. Takes milliseconds, and is safe from any thread.
HealthReport read_health(const std::filesystem::path& directory = ".");

}  // namespace ckpt
