#include "health/monitor.hpp"

#include <chrono>
#include <exception>
#include <utility>

namespace ckpt::internal {
namespace {

// Near a limit, checks are this many times as frequent.
constexpr int checks_near_limit = 10;

}  // namespace

Monitor::Monitor(Log log, const HealthOptions& options, std::function<void(const std::string&)> on_alarm,
                 std::function<bool()> check_store)
    : log_(std::move(log)),
      options_(options),
      on_alarm_(std::move(on_alarm)),
      check_store_(std::move(check_store)),
      rules_(options),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Monitor::watch(std::shared_ptr<const GpuProbe> probe, std::vector<int> gpus) {
  const std::scoped_lock guard(mutex_);
  probe_ = std::move(probe);
  gpus_ = std::move(gpus);
  check_gpus(false);
}

std::string Monitor::suspect() {
  const std::scoped_lock guard(mutex_);
  check_gpus(true);
  return rules_.suspect();
}

void Monitor::check_gpus(bool errors_only) {
  std::vector<GpuReading> readings;
  readings.reserve(gpus_.size());
  for (const int index : gpus_) readings.push_back(probe_->read(index));
  for (const std::string& warning :
       errors_only ? rules_.observe_errors(readings) : rules_.observe(readings)) {
    log_.warn("{}", warning);
    on_alarm_(warning);
  }
  pause_seconds_ = rules_.pause_seconds();
}

void Monitor::run(const std::stop_token& stop) {
  const std::chrono::duration<double> tick(options_.probe_interval_seconds / checks_near_limit);
  bool disk_near_limit = false;
  for (int ticks = 1;; ++ticks) {
    try {
      std::unique_lock guard(mutex_);
      if (wake_.wait_for(guard, stop, tick, [&] { return stop.stop_requested(); })) return;
      if (ticks < checks_near_limit && !disk_near_limit && !rules_.is_near_limit()) continue;
      ticks = 0;
      check_gpus(false);
      guard.unlock();
      disk_near_limit = check_store_();
    } catch (const std::exception& error) {
      log_.write(LogLevel::warning, error.what());
    }
  }
}

}  // namespace ckpt::internal
