#include "supervise/supervisor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "ckpt/health.hpp"
#include "ckpt/manager.hpp"
#include "store/batch_sizes.hpp"
#include "supervise/command_run.hpp"
#include "supervise/gpu_memory_tracker.hpp"
#include "supervise/step_back.hpp"

namespace ckpt::internal {
namespace {

constexpr int max_failed_starts = 3;
constexpr double reclaim_poll_seconds = 0.25;

// Runs the restart loop of `ckpt run`. Between attempts it judges how the last one ended, waits for its GPU
// memory to be freed, and reports what happened.
class Supervisor {
 public:
  Supervisor(const Context& context, const SupervisorOptions& settings)
      : context_(context),
        settings_(settings),
        keeper_(context, processes_),
        alerts_(context, processes_, settings.on_event),
        step_back_(context) {}

  int run() {
    const int code = restart_until_done();
    code == 0 || code == exit_preempted ? step_back_.keep() : step_back_.undo();
    // This tells Store::follow() that no restart is coming.
    if (processes_.stop_signal() != 0 && code != 0 && code != exit_preempted)
      note_event(context_, "run: stopped", "", "");
    return code;
  }

 private:
  static std::int64_t step_of(const std::optional<CheckpointInfo>& info) { return info ? info->step : -1; }

  int restart_until_done() {
    create_directories(*context_.fs, context_.directory);
    GpuMemoryTracker tracker(log_gpus("before the first start"), settings_.reclaim_tolerance);
    best_step_ = step_of(last_good_checkpoint(context_));
    for (;; ++attempt_) {
      const BatchSizes sizes = read_batch_sizes(context_);
      const std::int64_t from_step = step_of(last_good_checkpoint(context_));
      const CommandRun::Result result =
          CommandRun(context_, settings_, attempt_, processes_, alerts_).run(keeper_);
      alerts_.finish();
      log_gpus(fmt::format("after exit {}", attempt_));
      if (const auto code = judge(result)) return *code;

      const bool is_stuck = count_progress(result, sizes, from_step);
      if (settings_.max_restarts && attempt_ > *settings_.max_restarts && !is_stuck)
        return give_up(fmt::format("--max-restarts is {}", *settings_.max_restarts));
      if (is_stuck && !steps_back()) return give_up_stuck();

      reclaim(tracker);
      const double pause =
          std::ldexp(settings_.backoff_seconds, step_back_.is_trying() ? 0 : 2 * failed_starts_);
      if (processes_.stop_signal() == 0)
        report(context_, "restart", fmt::format("starting again in {:g} s", pause));
      if (!processes_.sleep(pause)) return 128 + processes_.stop_signal();
    }
  }

  // Counts a failed start, and returns whether the starts from this checkpoint have now failed too often.
  bool count_progress(const CommandRun::Result& result, const BatchSizes& before, std::int64_t from_step) {
    const std::int64_t step = step_of(last_good_checkpoint(context_));
    // A rewind counts as progress although the step goes down, because the run then trains on other data.
    if (step > best_step_ || result.trainer.has_rewound) {
      step_back_.keep();
      best_step_ = step;
      failed_starts_ = 0;
      return false;
    }
    // A start that only ruled out a batch size does not count toward the failed starts either.
    const BatchSizes now = read_batch_sizes(context_);
    if (now.too_large != before.too_large || (now.on_trial != before.on_trial && now.fits > 0)) return false;
    if (step_back_.is_trying()) return step <= from_step;
    return ++failed_starts_ >= max_failed_starts;
  }

  bool steps_back() {
    const auto last = last_good_checkpoint(context_);
    const bool may_restart = !settings_.max_restarts || attempt_ <= *settings_.max_restarts;
    return settings_.step_back && may_restart && last && step_back_.go_back(*last);
  }

  void alert(const Alert& it) {
    report(context_, it.event, it.detail);
    alerts_.raise(it, attempt_);
    alerts_.finish();
  }
  void alert(const std::string& event, const std::string& detail) { alert({event, detail}); }

  GpuMemoryTracker::Readings log_gpus(std::string_view when) const {
    GpuMemoryTracker::Readings gpus = read_health(context_.directory).gpus;
    if (!gpus.empty())
      report(context_, "memory", fmt::format("memory in use {}: {}", when, GpuMemoryTracker::describe(gpus)));
    return gpus;
  }

  // Returns the exit code for `ckpt run`, or nothing if the command should be restarted.
  std::optional<int> judge(const CommandRun::Result& result) {
    const auto& [exit_status, was_oom_killed, has_stalled, trainer] = result;
    const bool is_stopping = processes_.stop_signal() != 0;
    const bool has_failed = has_stalled || (exit_status.code != 0 && exit_status.code != exit_preempted);
    // The disk may have been wiped, and the failure is to be logged there.
    if (has_failed && !is_stopping) create_directories(*context_.fs, context_.directory);
    // A trainer that was ended for a hang may take that for a preemption, or even exit with 0.
    if (has_stalled) {
      if (is_stopping) return 128 + processes_.stop_signal();
      // The other ranks hang if the kernel has killed one.
      if (was_oom_killed) note_out_of_memory("hung");
      return std::nullopt;
    }
    if (!is_stopping && trainer.rewind_failure) {
      alert(*trainer.rewind_failure);
      return 1;
    }
    if (!is_stopping && trainer.wants_restart) return std::nullopt;
    if (exit_status.code == 0) return 0;
    if (exit_status.code == exit_preempted || trainer.preempted) {
      alert("preempted", "the trainer was preempted; " + name_last_good());
      return exit_preempted;
    }
    if (is_stopping) return exit_status.code;
    const std::string how =
        exit_status.signal
            ? fmt::format("was killed by signal {} ({})", exit_status.signal, strsignal(exit_status.signal))
            : fmt::format("exited with {}", exit_status.code);
    was_oom_killed || trainer.out_of_memory ? note_out_of_memory(how) : alert("crash", "the command " + how);
    return std::nullopt;
  }

  void note_out_of_memory(const std::string& how) {
    update_batch_sizes(context_, [](BatchSizes& sizes) { sizes.note_out_of_memory(sizes.in_use); });
    const std::int64_t too_large = read_batch_sizes(context_).too_large;
    alert("oom",
          fmt::format("the command ran out of memory and {}{}", how,
                      too_large > 1 ? fmt::format("; micro-batches will be under {}", too_large) : ""));
  }

  void reclaim(GpuMemoryTracker& tracker) {
    GpuMemoryTracker::Readings gpus = read_health(context_.directory).gpus;
    for (const std::string& line : tracker.held(gpus)) context_.log.info("waiting: {}", line);
    const double end = steady_seconds() + settings_.reclaim_timeout_seconds;
    while (!tracker.held(gpus).empty() && steady_seconds() < end) {
      if (!processes_.sleep(reclaim_poll_seconds)) return;
      gpus = read_health(context_.directory).gpus;
    }
    for (const std::string& line : tracker.held(gpus)) alert("held", line);
    for (const std::string& line : tracker.leaks(gpus)) alert("leak", "a leak: " + line);
  }

  std::string name_last_good() const {
    const auto last = last_good_checkpoint(context_);
    if (!last) return "there is no good checkpoint";
    // A checkpoint that is whole only in the mirror has no path here.
    return "the last good checkpoint is " + (last->path.empty() ? last->id : last->path.native());
  }

  int give_up(const std::string& why) {
    step_back_.undo();
    alert("gave-up", fmt::format("giving up: {}; {}", why, name_last_good()));
    return 1;
  }

  // The checkpoint is not called good here, because it may be what makes the starts fail.
  int give_up_stuck() {
    const bool has_stepped_back = step_back_.has_moved();
    step_back_.undo();
    const std::string why = fmt::format("{} starts brought no new checkpoint", failed_starts_);
    const auto last = last_good_checkpoint(context_);
    if (!last) return give_up(why);
    const std::string earlier = checkpoint_before_step(context_, last->step);
    const std::string advice =
        has_stepped_back ? "earlier checkpoints did no better, so the cause probably lies elsewhere"
        : earlier.empty()
            ? "it may be the cause, but there is no earlier one to roll back to"
            : fmt::format("if it is the cause, `ckpt rollback {} {}` goes back to the one before{}",
                          context_.directory.native(), earlier,
                          settings_.step_back ? "" : ", which --step-back tries by itself");
    alert("gave-up", fmt::format("giving up: {}; they resume from {}; {}", why,
                                 (context_.directory / last->id).native(), advice));
    return 1;
  }

  const Context& context_;
  const SupervisorOptions& settings_;
  Processes processes_;
  Keeper keeper_;
  Alerts alerts_;
  StepBack step_back_;
  std::int64_t attempt_ = 1;
  std::int64_t best_step_ = -1;
  int failed_starts_ = 0;  // The starts in a row that have not got past `best_step_`.
};

}  // namespace

int supervise(const Context& context, const SupervisorOptions& settings) {
  return Supervisor(context, settings).run();
}

}  // namespace ckpt::internal
