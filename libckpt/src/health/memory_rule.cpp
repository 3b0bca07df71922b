#include "health/memory_rule.hpp"

#include <algorithm>
#include <cstddef>

namespace ckpt::internal {
namespace {

constexpr std::size_t longest_window = 64;

// Bounds the number of snapshots that a slow leak can cause within the margin.
constexpr double snapshots_in_margin = 64;

HealthOptions trend_only(HealthOptions options) {
  options.memory_threshold = 2;
  options.retry_steps = 0;
  return options;
}

}  // namespace

Alarm MemoryRule::observe(const Moment& now, const MemoryReading& reading) {
  const auto capacity = static_cast<double>(reading.capacity);
  // A step that has not advanced means that the run resumed from an earlier checkpoint.
  if (!history_.empty() && history_.back().step >= now.step) history_.clear();
  const Point point{now.step, capacity - static_cast<double>(reading.level),
                    capacity - static_cast<double>(reading.peak)};
  history_.push_back(point);
  if (history_.size() > longest_window + 1) history_.pop_front();
  readings_with_retries_ = retries_ && reading.retries > *retries_ ? readings_with_retries_ + 1 : 0;
  retries_ = reading.retries;

  const double margin = margin_(capacity);
  const Alarm alarm = cause(now, reading, margin);
  if (alarm != Alarm::none || reading.pressure() > options_.memory_threshold - options_.memory_hysteresis) {
    last_trouble_ = now;
  }
  if (!snapshot_) {
    if (alarm != Alarm::none) snapshot_ = point;
    return alarm;
  }
  if (needs_another_snapshot(*snapshot_, margin)) {
    snapshot_ = {point.step, point.free, std::min(point.headroom, snapshot_->headroom)};
    return Alarm::still_rising;
  }
  if (now.seconds - last_trouble_.seconds >= options_.cooldown_seconds &&
      now.step - last_trouble_.step >= std::max<std::int64_t>(options_.cooldown_steps, 1)) {
    snapshot_.reset();
  }
  return Alarm::none;
}

Alarm MemoryRule::cause(const Moment& now, const MemoryReading& reading, double margin) const {
  if (reading.pressure() > options_.memory_threshold) return Alarm::threshold;
  if (options_.retry_steps > 0 && readings_with_retries_ >= options_.retry_steps) return Alarm::retries;
  return trend_reaches_limit(now, margin) ? Alarm::trend : Alarm::none;
}

// A rise is extrapolated no further than it has been observed: 20 steps of growth predict 20 steps ahead. Its
// rate is that of the slower half of those steps. So warming up and single jumps raise no alarm, while a fast
// leak is caught after three readings.
bool MemoryRule::trend_reaches_limit(const Moment& now, double margin) const {
  const auto pace = [](const Point& from, const Point& to) {
    return (from.free - to.free) / static_cast<double>(to.step - from.step);
  };
  const Point& newest = history_.back();
  for (std::size_t window = 2; window < history_.size(); window *= 2) {
    const Point& oldest = history_[history_.size() - 1 - window];
    const Point& middle = history_[history_.size() - 1 - window / 2];
    const double ahead = std::min({static_cast<double>(newest.step - oldest.step),
                                   static_cast<double>(options_.trend_steps), now.steps_until_safe});
    const double rise = ahead * std::min(pace(oldest, middle), pace(middle, newest));
    if (rise > 0 && rise >= newest.headroom - margin) return true;
  }
  return false;
}

// Another snapshot is due when the memory used up since the last one, if used up again, would reach the
// limit. Under a steady leak, each gap between snapshots is therefore half of the one before.
bool MemoryRule::needs_another_snapshot(const Point& last, double margin) const {
  const Point& now = history_.back();
  const double used_up = std::max(last.free - now.free, last.headroom - now.headroom);
  if (used_up < std::max(now.headroom - margin, margin / snapshots_in_margin)) return false;
  const auto steps = static_cast<double>(now.step - last.step);
  const bool next_steps_may_fail = 2 * used_up > now.headroom * steps;
  return steps >= static_cast<double>(options_.cooldown_steps) || next_steps_may_fail;
}

// The margin is negative so that the rule ignores growth of a few bytes per step, which small blocks absorb.
FragmentationRule::FragmentationRule(const HealthOptions& options)
    : rule_(trend_only(options), [](double capacity) { return -0.0005 * capacity; }) {}

Alarm FragmentationRule::observe(const Moment& now, MemoryReading reading) {
  reading.peak = minus(reading.capacity, reading.room_in_fragments.value_or(reading.capacity));
  const bool is_due = rule_.observe(now, reading) != Alarm::none && reading.room_in_fragments;
  streak_ = is_due ? streak_ + 1 : 0;
  if (!is_due) next_alarm_ = 1;
  if (streak_ < next_alarm_) return Alarm::none;
  next_alarm_ *= 4;
  return Alarm::fragmentation;
}

bool ShrinkRule::should_shrink(const MemoryReading& reading, bool already_reduced) {
  const std::uint64_t working = minus(reading.peak, reading.level);
  if (already_reduced && working < reading.capacity / 50) return false;
  if (working_memory_ && working >= *working_memory_ / 4 * 3) return false;
  working_memory_ = working;
  return true;
}

}  // namespace ckpt::internal
