#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "base/log.hpp"
#include "ckpt/health.hpp"
#include "health/gpu_probe.hpp"
#include "health/gpu_rules.hpp"

namespace ckpt::internal {

// Runs the slow checks, of the GPUs and the store, on a thread of its own.
class Monitor {
 public:
  // `on_alarm` is called for each new GPU problem, from any thread. `check_store` runs with each check, and
  // returns whether the disk is nearly full.
  Monitor(Log log, const HealthOptions& options, std::function<void(const std::string&)> on_alarm,
          std::function<bool()> check_store);

  // Sets the GPUs to watch, by NVML's index. It reads them at once, so that ECC errors from here on count as
  // new.
  void watch(std::shared_ptr<const GpuProbe> probe, std::vector<int> gpus);

  double pause_seconds() const { return pause_seconds_; }

  // Returns why checkpoints are suspect, or an empty string if all is well. It reads the GPUs now, so that a
  // checkpoint that is saved between two checks is marked too.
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
  std::jthread thread_;  // This is last, so that it stops before the other fields are destroyed.
};

}  // namespace ckpt::internal
