#include "supervise/command_run.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <utility>

#include "base/names.hpp"
#include "health/stack_signal.hpp"

namespace ckpt::internal {
namespace {

// After a stop signal the grace period is long, because a leftover process may be the trainer, still saving.
constexpr double stopping_grace_seconds = 600;
// The wait after SIGKILL is limited, because a process that hangs in a driver does not end even then.
constexpr double seconds_after_kill = 10;

constexpr double tick_seconds = 0.5;
constexpr double leftover_tick_seconds = 0.05;
constexpr double seconds_for_stack_trace = 0.1;

// The kernel counts OOM kills for the whole machine, so only a kill shortly before the command ends is
// attributed to it. The window covers the 30 s that torchrun gives the surviving ranks.
constexpr double oom_kill_window_seconds = 45;

}  // namespace

void report(const Context& context, std::string_view event, const std::string& detail) {
  context.log.info("{}", detail);
  note_event(context, fmt::format("run: {}", event), "", detail);
}

CommandRun::CommandRun(const Context& context, const SupervisorOptions& settings, std::int64_t number,
                       Processes& processes, Alerts& alerts)
    : context_(context),
      settings_(settings),
      number_(number),
      processes_(processes),
      alerts_(alerts),
      trainer_(context),
      heartbeats_(context) {
  if (settings.stall_timeout_seconds > 0)
    stall_watch_.emplace(settings.stall_timeout_seconds, steady_seconds());
}

Variables CommandRun::variables() const {
  Variables variables{{attempt_variable, std::to_string(number_)}};
  if (stall_watch_) {
    variables[heartbeat_variable] =
        fmt::format("{:.0f}", 1000 * StallWatch::interval_for(settings_.stall_timeout_seconds));
  }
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

void CommandRun::follow_events() {
  for (const Alert& alert : trainer_.refresh()) alerts_.raise(alert, number_);
}

// The traces are asked for one by one, so that their lines do not mix.
void CommandRun::print_stack_traces(const std::vector<Heartbeat>& ranks) {
  for (const ProcessInfo& process : processes_.command_processes()) {
    const auto rank = std::ranges::find_if(
        ranks, [&](const Heartbeat& it) { return it.host == context_.host && it.pid == process.pid; });
    // A loader's workers inherit the handler, and would bury the ranks' traces.
    if ((rank == ranks.end() && !ranks.empty()) || !has_handler_for(process.pid, stack_signal())) continue;
    context_.log.info("the Python stack of {}:", rank == ranks.end() ? describe_process(process.pid)
                                                                     : fmt::format("rank {}", rank->rank));
    kill(process.pid, stack_signal());
    sleep_seconds(seconds_for_stack_trace);
  }
}

void CommandRun::look_for_stall(double now) {
  const double timeout = settings_.stall_timeout_seconds;
  if (!stall_watch_ || stop_watch_ || now - last_look_ < StallWatch::interval_for(timeout)) return;
  last_look_ = now;
  const std::vector<Heartbeat> ranks = heartbeats_.of_all_ranks();
  if (!stall_watch_->observe(now, ranks, [&] { return meter_.measure(processes_.command_processes(), now); }))
    return;
  has_stalled_ = true;
  const std::string detail =
      fmt::format("no step has finished for {:g} s: {}", timeout, stall_watch_->describe(ranks));
  report(context_, "stalled", detail);
  alerts_.raise({"stalled", detail}, number_);
  print_stack_traces(ranks);
  for (const ProcessInfo& process : processes_.command_processes()) kill(process.pid, SIGTERM);
  stop_watch_.emplace(steady_seconds(), stop_grace_seconds, stop_grace_seconds);
}

// The grace period starts at the first stop signal. The command is killed only after a second signal, or a
// hang.
void CommandRun::follow_stop(double now) {
  if (now - last_stop_look_ < tick_seconds) return;
  last_stop_look_ = now;
  const std::optional<Heartbeat> leader = heartbeats_.of_leader();
  if (leader && leader->has_stepped && leader->step != last_step_) {
    if (last_step_) longest_step_seconds_ = std::max(longest_step_seconds_, now - last_step_seen_);
    last_step_ = leader->step;
    last_step_seen_ = now;
  }
  if (!stop_watch_ && processes_.terminations() > 0)
    stop_watch_.emplace(now, std::max(stop_grace_seconds, 2 * longest_step_seconds_), stuck_save_seconds);
  if (!stop_watch_) return;
  const ProcessList running = processes_.command_processes();
  const bool is_allowed = stop_watch_->allows_kill(now, leader, meter_.measure(running, now));
  if (!is_killing_ && (!is_allowed || running.empty() || (!has_stalled_ && processes_.terminations() < 2)))
    return;
  if (!std::exchange(is_killing_, true))
    report(context_, "killed", "the command has not stopped and is not saving, so it is killed");
  for (const ProcessInfo& process : running) kill(process.pid, SIGKILL);
}

void CommandRun::tick() {
  const double now = steady_seconds();
  alerts_.poll();
  follow_stop(now);
  look_for_stall(now);
}

// Only this process's own children get SIGTERM. When one ends, its children are adopted and get it in turn.
std::size_t CommandRun::end_leftovers(double grace_seconds) {
  std::set<pid_t> signalled;
  stall_watch_.reset();
  for (double end = steady_seconds() + grace_seconds; steady_seconds() < end + seconds_after_kill;
       processes_.wait(leftover_tick_seconds)) {
    const ProcessList left = processes_.command_processes();
    if (left.empty()) break;
    tick();
    if (is_killing_) end = std::min(end, steady_seconds());
    // After a hang, the stop watch decides when to kill.
    if (has_stalled_ && !is_killing_) end = steady_seconds() + grace_seconds;
    const bool is_late = steady_seconds() > end;
    for (const ProcessInfo& it : left) {
      if (it.parent == getpid() && (signalled.insert(it.pid).second || is_late))
        kill(it.pid, is_late ? SIGKILL : SIGTERM);
    }
  }
  processes_.end_command();
  return signalled.size();
}

CommandRun::Result CommandRun::run(const Keeper& keeper) {
  Variables all = variables();
  all.merge(keeper.marks());
  std::optional<std::uint64_t> kills = oom_kill_count();
  double oom_window_end = 0;
  const pid_t command = processes_.start_command(settings_.command, all);
  keeper.watch(command);
  const double seconds = std::min(
      tick_seconds, stall_watch_ ? StallWatch::interval_for(settings_.stall_timeout_seconds) : tick_seconds);
  std::optional<ExitStatus> exit_status;
  for (std::optional<double> give_up_at; !exit_status;) {
    processes_.wait(seconds);
    const auto before = std::exchange(kills, oom_kill_count());
    if (kills != before) oom_window_end = steady_seconds() + oom_kill_window_seconds;
    // The events are read before the leftovers are signalled, because a trainer among them would log that
    // signal as a preemption.
    exit_status = processes_.take_status(command);
    follow_events();
    if (!exit_status) tick();
    if (is_killing_ && !give_up_at) give_up_at = steady_seconds() + seconds_after_kill;
    if (!exit_status && give_up_at && steady_seconds() > *give_up_at) exit_status = {128 + SIGKILL, SIGKILL};
  }
  const bool was_oom_killed =
      kills ? steady_seconds() < oom_window_end : !is_killing_ && exit_status->code == 128 + SIGKILL;
  Result result{*exit_status, was_oom_killed, has_stalled_, trainer_.flags()};

  const bool is_stopping = !processes_.sleep(0);
  if (const std::size_t count = end_leftovers(is_stopping ? stopping_grace_seconds : stop_grace_seconds)) {
    report(context_, "cleanup",
           fmt::format("ended {} process{} that the command had left", count, count == 1 ? "" : "es"));
  }
  follow_events();
  const bool was_preempted = result.trainer.preempted;
  result.trainer = trainer_.flags();
  if (!is_stopping) result.trainer.preempted = was_preempted;
  return result;
}

}  // namespace ckpt::internal
