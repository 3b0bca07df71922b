#include "health/batch_rules.hpp"

#include <algorithm>

namespace ckpt::internal {
namespace {

// Less than this share of a pool makes no difference.
constexpr double small_share = 0.02;

double as_share(std::uint64_t bytes, const MemoryReading& reading) {
  return static_cast<double>(bytes) / static_cast<double>(reading.capacity);
}

bool is_about(std::uint64_t bytes, std::uint64_t other) {
  return std::max(bytes, other) - std::min(bytes, other) < other / 20;
}

}  // namespace

bool ShrinkRule::observe(const MemoryReading& reading, Alarm alarm) {
  const std::uint64_t working = reading.working();
  most_free_ = std::max(most_free_, minus(reading.capacity, reading.level));
  // A peak that the halving has left as it was, such as an evaluation's, is no reason to stay small.
  const bool is_unmoved = working_when_halved_ && is_about(working, *working_when_halved_);
  if (!is_unmoved) step_working_ = working;
  has_room_to_double_ = as_share(reading.level + 2 * step_working_, reading) <= threshold_;
  if (alarm == Alarm::none || !is_step_the_cause(reading, alarm)) return false;
  if (working_when_halved_ && working >= *working_when_halved_ / 4 * 3) return false;
  working_when_halved_ = working;
  step_working_ = 0;
  return true;
}

// A leak and another process both take away free memory between steps. The step is the cause only if it would
// be in trouble even with all the free memory that the run has ever had.
bool ShrinkRule::is_step_the_cause(const MemoryReading& reading, Alarm alarm) const {
  if (threshold_ < small_share) return true;  // Such a threshold is set to rehearse an alarm.
  if (as_share(reading.working(), reading) < small_share) return false;
  const std::uint64_t lost = most_free_ - minus(reading.capacity, reading.level);
  if (alarm == Alarm::retries) return as_share(lost, reading) < small_share;
  return as_share(minus(reading.peak, lost), reading) > threshold_;
}

void GrowRule::observe(const Moment& now, bool has_room) {
  if (!has_room) {
    room_since_ = waiting_since_ = std::nullopt;
    if (!full_since_ || now.step < full_since_->step) full_since_ = now;
  } else if (!waiting_since_ || now.step < waiting_since_->step) {
    room_since_ = waiting_since_ = now;
    full_since_.reset();
  }
}

bool GrowRule::has_waited(const std::optional<Moment>& since, const Moment& now, double share) const {
  return since && now.seconds - since->seconds >= share * seconds_ &&
         static_cast<double>(now.step - since->step) >= share * static_cast<double>(steps_);
}

bool GrowRule::restart_if_over(std::optional<Moment>& wait, const Moment& now) const {
  if (!has_waited(wait, now, 1)) return false;
  wait = now;
  return true;
}

bool GrowRule::asks_to_grow(const Moment& now) { return restart_if_over(waiting_since_, now); }
bool GrowRule::asks_for_new_marks(const Moment& now) { return restart_if_over(full_since_, now); }

void GrowRule::note_new_size(bool has_grown) {
  room_since_ = waiting_since_ = full_since_ = std::nullopt;
  if (!has_grown) return;
  seconds_ *= 2;
  steps_ *= 2;
}

}  // namespace ckpt::internal
