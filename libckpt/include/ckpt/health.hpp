#pragma once

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ckpt {

// The settings of the health guard, which Manager::after_step() runs. On a memory alarm, the guard takes an
// emergency snapshot, and lowers the micro-batch size if the step is the cause. See docs/health.md.
struct HealthOptions {
  bool enabled = true;  // false switches off everything below except `signals`

  // An alarm is raised when memory use passes this fraction of what the process can have.
  double memory_threshold = 0.90;

  // An alarm ends once memory use has stayed `memory_hysteresis` under the threshold for `cooldown_seconds`.
  double memory_hysteresis = 0.05;
  double cooldown_seconds = 300;

  // Emergency snapshots are at least this many steps apart, unless memory is about to run out before then.
  std::int64_t cooldown_steps = 5;

  // The guard extrapolates a rise in memory use at most this many steps ahead. Zero switches that off.
  std::int64_t trend_steps = 64;

  // An alarm is raised when the allocator retries in this many steps in a row. Zero switches that off.
  std::int64_t retry_steps = 2;

  // Halve the micro-batch size on an alarm that a step's own memory has caused. It is doubled again once
  // there has been room for that for `cooldown_seconds`.
  bool shrink_micro_batch = true;

  // Memory is read at most this often, so very fast steps do not each pay for a reading.
  double memory_interval_seconds = 0.005;

  // Temperature, ECC errors and free disk space are checked this often, and ten times as often near a limit.
  double probe_interval_seconds = 60;

  // While a GPU is hotter than `max_temperature`, in Celsius, after_step() pauses. Each check that finds it
  // too hot lengthens the pause by `pause_increment_seconds`, up to `max_pause_seconds`.
  double max_temperature = 85;
  double pause_increment_seconds = 0.1;
  double max_pause_seconds = 2;

  // After one of these signals, the next after_step() saves and tells the trainer to stop. Handlers that were
  // installed earlier still run, and are put back when the Manager is done. A signal that would have ended
  // the process, and that no after_step() answered, is raised again then.
  std::vector<int> signals{SIGTERM, SIGUSR1};
};

// In the readings below, an empty optional means that the value is unknown. Sizes are in bytes.

struct GpuProcess {
  std::int64_t pid = 0;
  std::optional<std::uint64_t> memory_used{};
};

struct GpuReading {
  int index = 0;  // the GPU's number in nvidia-smi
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

  // The limit and the usage of the cgroup with the least room left, among this process's cgroup and its
  // ancestors. They are empty if none has a limit.
  std::optional<std::uint64_t> cgroup_limit{};
  std::optional<std::uint64_t> cgroup_used{};

  std::optional<std::uint64_t> disk_free{};
};

struct HealthReport {
  std::vector<GpuReading> gpus{};  // the GPUs that CUDA_VISIBLE_DEVICES selects, in its order
  std::string no_gpu_reason{};
  HostReading host{};

  // These three cover all GPUs. Each is unknown if that reading is unknown for any GPU.
  std::optional<std::uint64_t> gpu_memory_total{};
  std::optional<std::uint64_t> gpu_memory_used{};
  std::optional<double> gpu_mean_load{};

  std::string summary() const;  // one line, for a training log
};

// Reads the GPUs, the host's memory, and the free space of the disk that holds `directory`. It takes
// milliseconds, and may be called from any thread.
HealthReport read_health(const std::filesystem::path& directory = ".");

}  // namespace ckpt
