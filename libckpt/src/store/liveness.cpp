#include "store/liveness.hpp"

#include <unistd.h>

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/names.hpp"
#include "base/process_table.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "store/heartbeat.hpp"
#include "store/state.hpp"

namespace ckpt::internal {
namespace {

// A network file system may show an old heartbeat for a minute.
constexpr std::chrono::seconds longest_silence{90};
constexpr std::uint64_t log_tail_bytes = 8 << 10;

// `ckpt run` needs less than this to wait for the GPUs, pause and start a trainer again.
constexpr std::chrono::minutes longest_restart{10};

bool is_logged(const std::vector<Json>& events, std::string_view name) {
  return std::ranges::any_of(events, [&](const Json& it) { return text_in(it, "event") == name; });
}

// Decides the state of the run whose last writer is `writer`.
class LivenessJudge {
 public:
  LivenessJudge(const Context& context, WriterRecord writer, std::chrono::seconds stall_timeout)
      : context_(context), writer_(std::move(writer)), stall_timeout_(stall_timeout) {}

  Liveness run(std::optional<Timestamp> heard) const {
    if (writer_.phase == WriterRecord::Phase::finished) {
      // It may have finished with a diverged loss, which its next start rewinds.
      const std::vector<Json> events = writer_.is_supervised ? last_events() : std::vector<Json>();
      return {.state = RunState::finished,
              .will_restart = is_logged(events, restart_event) && awaits_restart(events)};
    }
    if (!writer_.has_manager && !writer_.is_asked_to_stop) return judge_single_saves();
    if (writer_.phase == WriterRecord::Phase::stopped)
      return ended("it ended without close(), as after an exception");
    const std::optional<bool> exists = is_process_there();
    if (exists == false) return ended(fmt::format("it was killed, or exited abruptly (pid {})", writer_.pid));
    const std::optional<Heartbeat> beat = read_heartbeat(context_);
    const std::optional<Timestamp> beat_time = heartbeat_time(context_);
    if (!beat || !beat_time || beat->pid != writer_.pid || beat->host != writer_.host)
      return judge_without_heartbeat(heard);
    const std::chrono::seconds silence = since(*beat_time);
    if (!exists && silence > longest_silence)
      return ended(fmt::format("no heartbeat from {} for {}", writer_.host.name, format_duration(silence)));
    const auto idle = context_.now() - *beat_time + std::chrono::milliseconds(beat->idle_milliseconds);
    Liveness alive = running_or_stalled(
        idle > stall_timeout_ || silence > longest_silence,
        fmt::format("no progress for {}", format_duration(std::chrono::floor<std::chrono::seconds>(idle))));
    if (beat->has_stepped) alive.step = std::max(beat->step, alive.step.value_or(0));
    return alive;
  }

 private:
  std::chrono::seconds since(Timestamp time) const {
    return std::max(std::chrono::floor<std::chrono::seconds>(context_.now() - time), std::chrono::seconds(0));
  }

  // Returns nothing if the process is on another host, or in another container of this one.
  std::optional<bool> is_process_there() const {
    const bool is_visible = writer_.pid_namespace.empty() || writer_.pid_namespace == own_pid_namespace();
    if (writer_.host != context_.host || !is_visible) return std::nullopt;
    return is_process_running(writer_.pid, writer_.pid_started);
  }

  // Returns the newest events that the last writer has logged, newest first.
  std::vector<Json> last_events() const {
    std::vector<Json> events;
    try {
      events = EventReader(context_, log_tail_bytes).next();
    } catch (const Error&) {
      // Ignored: the state can be told without the log.
    }
    std::erase_if(events, [&](const Json& it) {
      return parse_timestamp(text_in(it, "time")).value_or(Timestamp{}) < writer_.started;
    });
    std::ranges::reverse(events);
    return events;
  }

  bool awaits_restart(const std::vector<Json>& events) const {
    Timestamp last = std::max(writer_.started, heartbeat_time(context_).value_or(Timestamp{}));
    if (!events.empty()) last = std::max(last, parse_timestamp(text_in(events[0], "time")).value_or(last));
    return writer_.is_supervised && since(last) < longest_restart && !is_logged(events, "run: gave-up") &&
           !is_logged(events, "run: stopped");
  }

  // Decides whether a trainer that is gone was stopped or has crashed. The check for a hang comes first,
  // because `ckpt run` also asks a hanging trainer to stop. Release 0.1.0 records a requested stop only in
  // the log.
  Liveness ended(std::string how) const {
    const std::vector<Json> events = last_events();
    if (is_logged(events, "run: stalled")) {
      how = "`ckpt run` has ended it for a hang";
    } else if (writer_.is_asked_to_stop ||
               (writer_.pid_namespace.empty() && is_logged(events, preempted_event))) {
      return {RunState::stopped};
    } else if (is_logged(events, out_of_memory_event) || is_logged(events, "run: oom")) {
      how = "it ran out of memory";
    }
    return {.state = RunState::crashed, .detail = std::move(how), .will_restart = awaits_restart(events)};
  }

  Liveness running_or_stalled(bool has_stalled, std::string stall) const {
    Liveness alive{has_stalled ? RunState::stalled : RunState::running, has_stalled ? std::move(stall) : ""};
    for (const Json& event : last_events()) {
      const std::string name = text_in(event, "event");
      if (name == "resumed") break;
      if (name != "step") continue;
      if (!alive.step) alive.step = step_in(event);
      alive.loss = number_in(event, "loss");
      if (alive.loss) break;
    }
    return alive;
  }

  // A trainer of release 0.1.0 has no heartbeat, but it logs its steps.
  Liveness judge_without_heartbeat(std::optional<Timestamp> heard) const {
    const auto log = try_status(*context_.fs, context_.directory / events_name);
    const std::chrono::seconds silence =
        since(std::max(writer_.started, heard.value_or(log ? log->modified : Timestamp{})));
    return running_or_stalled(silence > stall_timeout_, fmt::format("no heartbeat, and nothing logged for {}",
                                                                    format_duration(silence)));
  }

  // A program that only calls ckpt.save() leaves no record of how it ended. If it is this very process, its
  // saves are over, so it counts as stopped.
  Liveness judge_single_saves() const {
    const std::optional<bool> exists = is_process_there();
    const bool is_there =
        exists ? *exists && writer_.pid != getpid() : since(writer_.started) <= stall_timeout_;
    return {is_there ? RunState::running : RunState::stopped, "it saves without a Manager"};
  }

  const Context& context_;
  WriterRecord writer_;
  std::chrono::seconds stall_timeout_;
};

}  // namespace

void check_stall_timeout(std::chrono::seconds timeout) {
  if (timeout < std::chrono::seconds(1) || timeout > std::chrono::years(100))
    fail(ErrorCode::invalid_argument, "the stall timeout is {} s; it must be from a second to 100 years",
         timeout.count());
}

Liveness judge_liveness(const Context& context, std::chrono::seconds stall_timeout,
                        std::optional<Timestamp> heard) {
  std::optional<WriterRecord> writer = read_writer(context);
  // A trainer that ends, or is replaced, during this check would seem to have been killed.
  for (int attempt = 1; writer; ++attempt) {
    Liveness found = LivenessJudge(context, *writer, stall_timeout).run(heard);
    if (found.state != RunState::crashed || attempt == 3) return found;
    const std::optional<WriterRecord> before = std::exchange(writer, read_writer(context));
    if (writer == before) return found;
  }
  return {.detail = "no trainer has opened it", .has_trainer = false};
}

}  // namespace ckpt::internal
