#pragma once

#include <optional>
#include <string>

#include "supervise/alerts.hpp"
#include "supervise/heartbeats.hpp"
#include "supervise/keeper.hpp"
#include "supervise/stall_watch.hpp"
#include "supervise/stop_watch.hpp"
#include "supervise/supervisor.hpp"
#include "supervise/trainer_status.hpp"

namespace ckpt::internal {

// Says what the supervisor does, on stderr and in the event log.
void report(const Context& context, std::string_view event, const std::string& detail);

// Runs the command once, and watches it until all of its processes have ended.
class CommandRun {
 public:
  struct Result {
    ExitStatus exit_status{};
    bool was_oom_killed = false;
    bool has_stalled = false;
    TrainerStatus::Flags trainer{};
  };

  CommandRun(const Context& context, const SupervisorOptions& settings, std::int64_t number,
             Processes& processes, Alerts& alerts);

  Result run(const Keeper& keeper);

 private:
  Variables variables() const;
  void tick();
  void follow_events();
  void look_for_stall(double now);
  void print_stack_traces(const std::vector<Heartbeat>& ranks);
  void follow_stop(double now);
  std::size_t end_leftovers(double grace_seconds);

  const Context& context_;
  const SupervisorOptions& settings_;
  std::int64_t number_;
  Processes& processes_;
  Alerts& alerts_;
  TrainerStatus trainer_;
  NewHeartbeats heartbeats_;
  ActivityMeter meter_;
  std::optional<StallWatch> stall_watch_;
  double last_look_ = 0;
  bool has_stalled_ = false;

  // A trainer may be in a long step or a validation when a signal comes, so its grace period is at least
  // twice its longest step.
  std::optional<std::int64_t> last_step_;
  double last_step_seen_ = 0;
  double longest_step_seconds_ = 0;

  std::optional<StopWatch> stop_watch_;  // It is set once the trainer has been told to stop.
  double last_stop_look_ = 0;
  bool is_killing_ = false;
};

}  // namespace ckpt::internal
