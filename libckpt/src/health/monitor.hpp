#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "base/log.hpp"
#include "health/gpu_probe.hpp"
#include "health/gpu_rules.hpp"

namespace ckpt::internal {

// Runs the slow probes on a thread of its own.
class Monitor {
 public:
  // `on_alarm` is told of each new GPU problem, from any thread. `check_store` runs with each check, and
  // returns whether the disk is near its limit.
  Monitor(Log log, const HealthOptions& options, std::function<void(const std::string&)> on_alarm,
          std::function<bool()> check_store);

  // By NVML's index. Checks at once, so that errors from here on count as new.
  void watch(std::shared_ptr<const GpuProbe> probe, std::vector<int> gpus);

  double pause_seconds() const { return pause_seconds_; }

  // Asks the GPUs now, so that no checkpoint between two checks escapes the mark. Empty if all is well.
  std::string suspect();

 private:
  void run(const std::stop_token& stop);
  void check_gpus(bool errors_only);

  Log log_;
  const HealthOptions& options_;
  std::function<void(const std::string&)> on_alarm_;
  std::function<bool()> check_store_;
  std::atomic<double> pause_seconds_ = 0;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::shared_ptr<const GpuProbe> probe_;
  std::vector<int> gpus_;
  GpuRules rules_;
  std::jthread thread_;  // last, so that it stops before the rest goes
};

}  // namespace ckpt::internal
