#include "supervise/supervisor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "base/names.hpp"
#include "base/processes.hpp"
#include "ckpt/error.hpp"
#include "ckpt/health.hpp"
#include "ckpt/manager.hpp"
#include "events/events.hpp"
#include "fs/files.hpp"
#include "store/batch_sizes.hpp"
#include "supervise/gpu_memory_tracker.hpp"
#include "supervise/trainer_status.hpp"

namespace ckpt::internal {
namespace {

constexpr int max_idle_attempts = 3;
constexpr double leftover_grace_seconds = 10;
// After a stop signal the grace period is long, because a leftover process may be the trainer, still saving.
constexpr double stopping_grace_seconds = 600;
constexpr double hook_seconds = 60;
constexpr double reclaim_poll_seconds = 0.25;

// The kernel counts OOM kills for the whole machine, so only a kill shortly before the command ends is
// attributed to it. The window covers the 30 s that torchrun gives the surviving ranks.
constexpr std::chrono::seconds oom_kill_window{45};

// Runs the restart loop of `ckpt run`. Between attempts it ends leftover processes, waits for their GPU
// memory to be freed, and reports what happened.
class Supervisor {
 public:
  Supervisor(const Context& context, const SupervisorOptions& settings)
      : context_(context), settings_(settings) {}

  int run() {
    create_directories(*context_.fs, context_.directory);
    GpuMemoryTracker tracker(log_gpus("before the first start"), settings_.reclaim_tolerance);
    std::int64_t best_step = step_of(last_good_checkpoint(context_));
    for (int idle = 0;; ++attempt_) {
      const BatchSizes sizes = read_batch_sizes(context_);
      if (const auto code = run_attempt()) return *code;

      // An attempt that only ruled out a batch size does not count toward `max_idle_attempts`.
      const BatchSizes now = read_batch_sizes(context_);
      const bool has_learned =
          now.too_large != sizes.too_large || (now.on_trial != sizes.on_trial && now.fits > 0);
      const std::int64_t step = step_of(last_good_checkpoint(context_));
      idle = step > best_step ? 0 : idle + (has_learned ? 0 : 1);
      best_step = std::max(best_step, step);
      if (idle >= max_idle_attempts) return give_up(fmt::format("{} starts brought no new checkpoint", idle));
      if (settings_.max_restarts && attempt_ > *settings_.max_restarts)
        return give_up(fmt::format("--max-restarts is {}", *settings_.max_restarts));

      reclaim(tracker);
      const double pause = std::ldexp(settings_.backoff_seconds, 2 * idle);
      if (processes_.stop_signal() == 0) report("restart", fmt::format("starting again in {:g} s", pause));
      if (!processes_.sleep(pause)) return 128 + processes_.stop_signal();
    }
  }

 private:
  static std::int64_t step_of(const std::optional<CheckpointInfo>& info) { return info ? info->step : -1; }

  void report(std::string_view event, const std::string& detail) const {
    context_.log.info("{}", detail);
    note_event(context_, fmt::format("run: {}", event), "", detail);
  }

  void alert(const std::string& event, const std::string& detail) {
    report(event, detail);
    if (settings_.on_event.empty()) return;
    const auto last = last_good_checkpoint(context_);
    const Variables variables{{"CKPT_EVENT", event},
                              {"CKPT_DETAIL", detail},
                              {"CKPT_DIR", context_.directory},
                              {"CKPT_CHECKPOINT", last ? last->id : ""},
                              {attempt_variable, std::to_string(attempt_)}};
    try {
      const auto exit_status = processes_.run_hook(settings_.on_event, variables, hook_seconds);
      if (!exit_status) context_.log.warn("--on-event was killed after {} s", hook_seconds);
      if (exit_status && exit_status->code != 0)
        context_.log.warn("--on-event exited with {}", exit_status->code);
    } catch (const Error& error) {
      context_.log.warn("--on-event: {}", error.what());
    }
  }

  GpuMemoryTracker::Readings log_gpus(std::string_view when) const {
    GpuMemoryTracker::Readings gpus = read_health(context_.directory).gpus;
    if (!gpus.empty())
      report("memory", fmt::format("memory in use {}: {}", when, GpuMemoryTracker::describe(gpus)));
    return gpus;
  }

  Variables command_variables() const {
    Variables variables{{attempt_variable, std::to_string(attempt_)}};
    // torchrun forwards the signals in this variable. Without it, torchrun would die of SIGUSR1 and not pass
    // it on.
    constexpr const char* torchrun_signals = "PET_SIGNALS_TO_HANDLE";
    if (!std::getenv(torchrun_signals)) variables[torchrun_signals] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1";
    // By default torchrun kills its workers 30 s after such a signal, which is too soon for a large save.
    constexpr const char* torchrun_timeout = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
    if (!std::getenv(torchrun_timeout))
      variables[torchrun_timeout] = fmt::format("{:.0f}", stopping_grace_seconds);
    return variables;
  }

  // Runs the command once. Returns the exit code for `ckpt run`, or nothing if the command should be
  // restarted.
  std::optional<int> run_attempt() {
    TrainerStatus trainer(context_);
    std::optional<std::uint64_t> kills = oom_kill_count();
    std::chrono::steady_clock::time_point oom_window_end;
    const ExitStatus exit_status = processes_.run(settings_.command, command_variables(), [&] {
      const auto before = std::exchange(kills, oom_kill_count());
      if (kills != before) oom_window_end = std::chrono::steady_clock::now() + oom_kill_window;
    });
    const bool was_oom_killed =
        kills ? std::chrono::steady_clock::now() < oom_window_end : exit_status.code == 128 + SIGKILL;

    // The events are read before the leftovers are signalled, because a trainer among them would log that
    // signal as a preemption.
    trainer.refresh();
    const bool is_stopping = !processes_.sleep(0);
    if (const std::size_t count =
            processes_.end_leftovers(is_stopping ? stopping_grace_seconds : leftover_grace_seconds))
      report("cleanup",
             fmt::format("ended {} process{} that the command had left", count, count == 1 ? "" : "es"));
    if (is_stopping) trainer.refresh();
    log_gpus(fmt::format("after exit {}", attempt_));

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
    if (!was_oom_killed && !trainer.out_of_memory) {
      alert("crash", "the command " + how);
      return std::nullopt;
    }
    update_batch_sizes(context_, [](BatchSizes& sizes) { sizes.note_out_of_memory(sizes.in_use); });
    const std::int64_t too_large = read_batch_sizes(context_).too_large;
    alert("oom",
          fmt::format("the command ran out of memory and {}{}", how,
                      too_large > 1 ? fmt::format("; micro-batches will be under {}", too_large) : ""));
    return std::nullopt;
  }

  void reclaim(GpuMemoryTracker& tracker) {
    GpuMemoryTracker::Readings gpus = read_health(context_.directory).gpus;
    for (const std::string& line : tracker.held(gpus)) context_.log.info("waiting: {}", line);
    const auto end =
        std::chrono::steady_clock::now() + std::chrono::duration<double>(settings_.reclaim_timeout_seconds);
    while (!tracker.held(gpus).empty() && std::chrono::steady_clock::now() < end) {
      if (!processes_.sleep(reclaim_poll_seconds)) return;
      gpus = read_health(context_.directory).gpus;
    }
    for (const std::string& line : tracker.held(gpus)) alert("held", line);
    for (const std::string& line : tracker.leaks(gpus)) alert("leak", "a leak: " + line);
  }

  std::string name_last_good() const {
    const auto last = last_good_checkpoint(context_);
    return last ? "the last good checkpoint is " + last->path.native() : "there is no good checkpoint";
  }

  int give_up(const std::string& why) {
    alert("gave-up", fmt::format("giving up: {}; {}", why, name_last_good()));
    return 1;
  }

  const Context& context_;
  const SupervisorOptions& settings_;
  Processes processes_;
  std::int64_t attempt_ = 1;
};

}  // namespace

int supervise(const Context& context, const SupervisorOptions& settings) {
  return Supervisor(context, settings).run();
}

}  // namespace ckpt::internal
