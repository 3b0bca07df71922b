#include "trainer/guard.hpp"

#include <cstring>

#include "events/events.hpp"

namespace ckpt::internal {
namespace {

std::string stopped_by(int signal) {
  return fmt::format("stopped by signal {} ({})", signal, strsignal(signal));
}

}  // namespace

Guard::Guard(const Context& context, const HealthOptions& options, Tracked& tracked, SideFaults& faults,
             const Path& system_root)
    : context_(context),
      options_(options),
      tracked_(tracked),
      faults_(faults),
      signals_(options.signals, SignalWatch::Unanswered::raised_again),
      memory_(options, context.log, system_root) {}

void Guard::start_monitor(std::function<bool()> check_store) {
  if (!options_.enabled) return;
  const auto log_alarm = [this](const std::string& detail) { note_event(context_, "alarm", "", detail); };
  monitor_.emplace(context_.log, options_, log_alarm, std::move(check_store));
}

void Guard::watch_devices() {
  faults_.pass_over("a device is not watched", [this] {
    auto indices = memory_.watch(tracked_.devices());
    if (!indices) return;
    gpus_ = {memory_.gpu_probe(), std::move(*indices)};
    if (monitor_) monitor_->watch(gpus_.probe, gpus_.indices);
  });
}

void Guard::find_devices() {
  if (knows_devices_) return;
  faults_.pass_over("no device is watched until the next save", [this] { tracked_.find_devices(); });
  watch_devices();
  knows_devices_ = true;
}

// An alarm whose snapshot failed is raised again, after twice as many steps each time.
std::optional<MemoryAlarm> Guard::check_memory(const Moment& now) {
  if (!options_.enabled) return std::nullopt;
  std::optional<MemoryAlarm> alarm;
  faults_.pass_over("memory could not be read, so an alarm may be missed",
                    [&] { alarm = memory_.check(now); });
  if (alarm) {
    pending_alarm_ = {alarm->reason, now.step, now.step + 1};
  } else if (pending_alarm_ && now.step >= pending_alarm_->retry_at) {
    pending_alarm_->retry_at = 2 * now.step - pending_alarm_->raised_at;
    alarm = {pending_alarm_->reason};
  }
  return alarm;
}

Proposal Guard::check(const Moment& now, bool may_grow) {
  const MemoryAlarm alarm = check_memory(now).value_or(MemoryAlarm{});
  if (may_grow && memory_.growth().asks_for_new_marks(now))
    faults_.pass_over("a high-water mark could not be reset", [this] { memory_.renew_marks(); });
  if (const auto signal = signals_.take()) pending_stop_ = stopped_by(*signal);
  return {.alarm = alarm.reason,
          .stop = pending_stop_,
          .shrink = alarm.shrink,
          .grow = may_grow && memory_.growth().asks_to_grow(now)};
}

void Guard::note_resume(std::int64_t step) {
  if (pending_alarm_) pending_alarm_ = {pending_alarm_->reason, step, step + 1};
}

void Guard::note_saved(const Proposal& granted) {
  pending_alarm_.reset();
  if (!granted.alarm.empty()) relieve(After::alarm);
  if (granted.stop.empty()) return;
  pending_stop_.clear();
  signals_.note_stop();
}

std::string Guard::unanswered_signal() const {
  const auto signal = signals_.unanswered();
  return signal ? stopped_by(*signal) : "";
}

StagingRoom Guard::staging_room() {
  StagingRoom room;
  faults_.pass_over("the host's free memory is unknown, so a save is streamed",
                    [&] { room = memory_.staging_room(); });
  return room;
}

void Guard::relieve(After after) {
  faults_.pass_over("an allocator's cache could not be emptied", [&] { memory_.relieve(after); });
}

std::function<std::string()> Guard::suspect() {
  if (!monitor_) return {};
  return [this] {
    std::string reason;
    faults_.pass_over("a checkpoint was not checked for ECC errors", [&] { reason = monitor_->suspect(); });
    return reason;
  };
}

}  // namespace ckpt::internal
