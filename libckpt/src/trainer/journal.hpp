#pragma once

#include <chrono>
#include <deque>
#include <future>

#include "base/scope_exit.hpp"
#include "ckpt/manager.hpp"
#include "events/events.hpp"
#include "health/host_probe.hpp"
#include "trainer/guard.hpp"

namespace ckpt::internal {

// Writes a trainer's steps and its memory readings to events.jsonl, and measures the time lost to saving.
// Only the training thread calls it, and only the leader adds steps.
//
// Invariant: the disk is written on other threads, so only flush_and_wait() and note_end() wait for it. A
// fault costs lines of the log, and is never thrown.
class Journal {
 public:
  // `on_loss` is told each loss once it has been read, which may be a second after its step.
  using OnLoss = std::function<void(std::int64_t step, double loss)>;
  Journal(const Context& context, const Options& options, Path system_root, SideFaults& faults,
          OnLoss on_loss);

  void restart_clocks();

  void add(std::int64_t step, const StepInfo& info, const WatchedGpus& gpus);

  // read_losses() reads the losses of the steps so far, and flush() also starts to write them. add() does
  // both once a second.
  void read_losses();
  void flush();
  // Like flush(), but it does not leave the steps for later if a write is under way. The result is ready once
  // all steps so far are in the log.
  std::shared_future<void> flush_all();
  void flush_and_wait();
  void note_end(std::string_view event);

  double saving_seconds() const { return std::chrono::duration<double>(saving_).count(); }

  // The time until the returned object is destroyed counts as lost to saving.
  auto time_saving(bool counts = true) {
    return ScopeExit([this, counts, since = counts ? Clock::now() : Clock::time_point()] {
      if (counts) saving_ += Clock::now() - since;
    });
  }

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
  void start_writing();
  void start_readings(std::int64_t step, const WatchedGpus& gpus);

  const Context& context_;
  const Options& options_;
  SideFaults& faults_;
  OnLoss on_loss_;
  std::deque<Step> unread_;
  std::vector<Step> unwritten_;

  Clock::time_point started_ = Clock::now();
  Clock::time_point last_step_ = started_;
  Clock::time_point last_flush_ = started_;
  Clock::duration saving_{};
  Clock::duration saving_at_last_step_{};

  HostProbe host_probe_;

  // These two are declared last, so that their threads end before the fields that they use are destroyed.
  std::shared_future<void> writing_;
  std::shared_future<void> reading_;
};

}  // namespace ckpt::internal
