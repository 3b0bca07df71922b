#include "health/memory_rule.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace ckpt::internal {
namespace {

constexpr std::size_t longest_window = 64;

// Bounds the number of snapshots that a slow leak can cause within the margin.
constexpr double snapshots_in_margin = 64;

// A climb gets further snapshots only within this share of the capacity, or this many steps, of the limit.
constexpr double near_share = 0.05;
constexpr double near_steps = 2.5;

// Use may exceed the familiar height by this share of the capacity, but only by a quarter of the room above.
constexpr double familiar_tolerance = 0.02;

// However familiar the height, a rise that would reach the limit within this many steps is snapshotted.
constexpr double last_steps = 1.5;

HealthOptions trend_only(HealthOptions options) {
  options.memory_threshold = 2;
  options.memory_hysteresis = 1;
  options.retry_steps = 0;
  return options;
}

}  // namespace

Alarm MemoryRule::observe(const Moment& now, const MemoryReading& reading) {
  add_to_history(now, reading);
  if (climb_) follow_climb(*climb_);
  const bool is_known = is_familiar();
  const Alarm alarm = is_known ? Alarm::none : cause(now, reading);
  const bool is_high = reading.pressure() > options_.memory_threshold - options_.memory_hysteresis;
  if (alarm != Alarm::none || (is_high && climb_)) last_trouble_ = now;

  const Point& point = history_.back();
  if (!climb_ && alarm != Alarm::none) {
    climb_ = {point, point.free, point.headroom, point.free - point.headroom, capacity_ - point.headroom};
    is_raised_ = true;
    return alarm;
  }
  if (climb_ && !is_known && needs_another_snapshot(climb_->snapshot)) {
    climb_->snapshot = {point.step, point.free, std::min(point.headroom, climb_->snapshot.headroom)};
    return Alarm::still_rising;
  }
  if (now.seconds - last_trouble_.seconds >= options_.cooldown_seconds &&
      now.step - last_trouble_.step >= std::max<std::int64_t>(options_.cooldown_steps, 1)) {
    is_raised_ = false;
    if (climb_) end_climb(*climb_);
  }
  return Alarm::none;
}

void MemoryRule::add_to_history(const Moment& now, const MemoryReading& reading) {
  capacity_ = static_cast<double>(reading.capacity);
  margin_ = margin_of_(capacity_);
  // A step that has not advanced means that the run resumed from an earlier checkpoint.
  if (!history_.empty() && history_.back().step >= now.step) history_.clear();
  last_trouble_.step = std::min(last_trouble_.step, now.step);
  history_.push_back({now.step, capacity_ - static_cast<double>(reading.level),
                      capacity_ - static_cast<double>(reading.peak)});
  if (history_.size() > longest_window + 1) history_.pop_front();
  readings_with_retries_ = retries_ && reading.retries > *retries_ ? readings_with_retries_ + 1 : 0;
  retries_ = reading.retries;
}

void MemoryRule::follow_climb(Climb& climb) {
  Point& point = history_.back();
  if (point.free > climb.least_free + std::max(options_.memory_hysteresis, familiar_tolerance) * capacity_)
    return end_climb(climb);
  // This comes first, because only a height that was really reached may become familiar.
  climb.least_free = std::min(climb.least_free, point.free);
  climb.least_headroom = std::min(climb.least_headroom, point.headroom);
  climb.highest_peak = std::max(climb.highest_peak, capacity_ - point.headroom);
  // Each snapshot resets the high-water mark, but a large batch that has come once may come again.
  if (margin_ > 0) {
    climb.working = std::max(climb.working, point.free - point.headroom);
    point.headroom = point.free - climb.working;
  }
}

void MemoryRule::end_climb(const Climb& climb) {
  const Height before = familiar_.value_or(Height{capacity_, 0});
  familiar_ = {std::min(climb.least_headroom, before.headroom), std::max(climb.highest_peak, before.peak)};
  climb_.reset();
}

void MemoryRule::forget_working_memory() {
  if (climb_) climb_->working = 0;
}

bool MemoryRule::is_familiar() const {
  if (!familiar_ || keeps_retrying()) return false;
  const double headroom = history_.back().headroom;
  const double tolerance = std::min(familiar_tolerance * capacity_, familiar_->headroom / 4);
  return headroom > std::max(familiar_->headroom - tolerance, margin_) &&
         capacity_ - headroom < familiar_->peak + familiar_tolerance * capacity_ &&
         !trend_reaches_limit(last_steps);
}

bool MemoryRule::keeps_retrying() const {
  return options_.retry_steps > 0 && readings_with_retries_ >= options_.retry_steps;
}

Alarm MemoryRule::cause(const Moment& now, const MemoryReading& reading) const {
  if (reading.pressure() > options_.memory_threshold) return Alarm::threshold;
  if (keeps_retrying()) return Alarm::retries;
  const double steps_ahead = std::min(static_cast<double>(options_.trend_steps), now.steps_until_safe);
  return trend_reaches_limit(steps_ahead) ? Alarm::trend : Alarm::none;
}

// A rise is extrapolated no further than it has been observed: 20 steps of growth predict 20 steps ahead. Its
// rate is that of the slower half of those steps. So warming up and single jumps raise no alarm, while a fast
// leak is caught after three readings.
bool MemoryRule::trend_reaches_limit(double steps_ahead) const {
  const auto pace = [](const Point& from, const Point& to) {
    return (from.free - to.free) / static_cast<double>(to.step - from.step);
  };
  const Point& newest = history_.back();
  for (std::size_t window = 2; window < history_.size(); window *= 2) {
    const Point& oldest = history_[history_.size() - 1 - window];
    const Point& middle = history_[history_.size() - 1 - window / 2];
    const double ahead = std::min(static_cast<double>(newest.step - oldest.step), steps_ahead);
    const double rise = ahead * std::min(pace(oldest, middle), pace(middle, newest));
    if (rise > 0 && rise >= newest.headroom - margin_) return true;
  }
  return false;
}

// Another snapshot is due when the memory used up since the last one, if used up again, would reach the
// limit. Under a steady leak, each gap between snapshots is therefore half of the one before.
bool MemoryRule::needs_another_snapshot(const Point& last) const {
  const Point& now = history_.back();
  const double used_up = std::max(last.free - now.free, last.headroom - now.headroom);
  if (used_up < std::max(now.headroom - margin_, margin_ / snapshots_in_margin)) return false;
  if (now.headroom > near_share * capacity_ && !trend_reaches_limit(near_steps)) return false;
  const auto steps = static_cast<double>(now.step - last.step);
  const bool next_steps_may_fail = 2 * used_up > std::abs(now.headroom) * steps;
  return steps >= static_cast<double>(options_.cooldown_steps) || next_steps_may_fail;
}

// The margin is negative so that the rule ignores growth of a few bytes per step, which small blocks absorb.
FragmentationRule::FragmentationRule(const HealthOptions& options)
    : rule_(trend_only(options), [](double capacity) { return -0.0005 * capacity; }) {}

// A level that has fallen back before may rise by as much again without being a leak. A rise that would fit
// into the fragments, and leaves them as they were, has taken whole blocks.
Alarm FragmentationRule::observe(const Moment& now, MemoryReading reading) {
  const bool is_record = reading.level >= highest_level_;
  const std::optional<std::uint64_t> room = reading.room_in_fragments;
  const std::optional<std::uint64_t> room_before = std::exchange(last_room_, room);
  const bool may_split =
      room && (room_before.value_or(*room) != *room || minus(reading.level, highest_level_) >= *room);
  highest_level_ = std::max(highest_level_, reading.level);
  largest_fall_ = std::max(largest_fall_, highest_level_ - reading.level);
  reading.peak = minus(reading.capacity, room.value_or(reading.capacity) + largest_fall_);
  const bool is_due = rule_.observe(now, reading) != Alarm::none && is_record && may_split;
  streak_ = is_due ? streak_ + 1 : 0;
  if (!is_due) next_alarm_ = 1;
  if (streak_ < next_alarm_) return Alarm::none;
  next_alarm_ *= 4;
  return Alarm::fragmentation;
}

}  // namespace ckpt::internal
