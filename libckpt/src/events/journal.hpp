#pragma once

#include <chrono>
#include <deque>
#include <future>

#include "ckpt/manager.hpp"
#include "events/events.hpp"
#include "health/gpu_probe.hpp"
#include "health/host_probe.hpp"
#include "health/spike_rule.hpp"

namespace ckpt::internal {

// Reads what is costly to read, and turns the named fields into metrics.
void complete(StepInfo& info);

// A trainer's steps on their way into events.jsonl, and past the spike rule. For the training thread, which
// it never makes wait for the disk.
class Journal {
 public:
  Journal(const Context& context, const Options& options, Path system_root,
          std::function<void(const Spike&)> on_spike);

  // Starts the clocks, and takes the losses up to `step` from the file. `newest` is the last spike before it.
  void restart(std::int64_t step, const std::optional<Spike>& newest);

  void watch(std::shared_ptr<const GpuProbe> probe, std::vector<int> gpus);
  void add(std::int64_t step, const StepInfo& info);

  // Judges the steps so far and starts to write them. That happens by itself every second.
  void flush();
  void flush_and_wait();
  void note_end(std::string_view event);

  // Counts the time until it goes as lost to saving.
  std::shared_ptr<void> time_saving();

 private:
  using Clock = std::chrono::steady_clock;
  struct Step {
    std::int64_t step;
    StepInfo info;
    Timestamp time;
    double step_seconds;
    double run_seconds;
    double saving_seconds;
  };

  static Json to_event(const Step& step);
  void start_readings(std::int64_t step);

  const Context& context_;
  const Options& options_;
  std::function<void(const Spike&)> on_spike_;
  SpikeRule rule_;
  std::deque<Step> unjudged_;
  std::vector<Step> unwritten_;

  Clock::time_point started_ = Clock::now();
  Clock::time_point last_step_ = started_;
  Clock::time_point last_flush_ = started_;
  Clock::duration saving_{};
  Clock::duration saving_at_last_step_{};

  HostProbe host_probe_;
  std::shared_ptr<const GpuProbe> gpu_probe_;
  std::vector<int> gpus_;
  std::future<void> writing_;  // these two last, so that they are waited for before the rest goes
  std::future<void> reading_;
};

}  // namespace ckpt::internal
