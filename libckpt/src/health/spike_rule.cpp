#include "health/spike_rule.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace ckpt::internal {
namespace {

constexpr std::size_t min_history = 20;
// A loss that stays high for more steps than this has reached a new level.
constexpr std::int64_t longest_spike = 1000;

// These four are distances from the median, in the standard deviations that normally distributed noise would
// have.
constexpr double deviations_to_90th = 1.28;
constexpr double raised = 2.5;
constexpr double high = 5;
constexpr double extreme = 15;
constexpr int high_steps = 3;

// The standard deviation counts as at least this fraction of the usual loss, so that a small wobble in a
// smooth curve is no spike.
constexpr double min_deviation = 0.02;

// Returns how many standard deviations `loss` lies above the usual loss. Positive losses are compared by
// their logarithms, because their noise has a long upper tail.
double deviations(double loss, const Spike& baseline) {
  if (!std::isfinite(loss)) return std::numeric_limits<double>::infinity();
  if (!(loss > baseline.usual)) return 0;
  if (baseline.usual > 0) {
    const double deviation = std::log1p(baseline.spread / baseline.usual) / deviations_to_90th;
    return std::log(loss / baseline.usual) / std::max(deviation, min_deviation);
  }
  // A loss that is usually zero, such as a hinge loss, has too few other values to show their spread.
  if (baseline.usual == 0) return 0;
  return (loss - baseline.usual) /
         std::max(baseline.spread / deviations_to_90th, -min_deviation * baseline.usual);
}

}  // namespace

// A small lasting shift, such as new data causes, counts as recovered. Otherwise the spike would stay open
// and hide later ones.
bool has_recovered(double loss, const Spike& spike) {
  return deviations(loss, spike) < high ||
         (std::isfinite(loss) && loss - spike.usual < std::abs(spike.usual) / 2);
}

void SpikeRule::remember(double loss) {
  if (recent_.size() == window) recent_.pop_front();
  recent_.push_back(loss);
}

Spike SpikeRule::baseline() const {
  if (recent_.size() < min_history) return {.usual = std::numeric_limits<double>::quiet_NaN()};
  std::array<double, window> buffer{};
  const auto end = std::ranges::copy(recent_, buffer.begin()).out;
  const auto median = buffer.begin() + std::ssize(recent_) / 2;
  const auto ninetieth = buffer.begin() + std::ssize(recent_) * 9 / 10;
  std::nth_element(buffer.begin(), ninetieth, end);
  std::nth_element(buffer.begin(), median, ninetieth);
  return {.usual = *median, .spread = *ninetieth - *median};
}

void SpikeRule::wait_for_recovery(const Spike& spike, std::int64_t step, double loss) {
  recovered_in_a_row_ = has_recovered(loss, spike) ? recovered_in_a_row_ + 1 : 0;
  if (recovered_in_a_row_ > 0) remember(loss);
  const bool is_new_level =
      step - spike.step > longest_spike && std::isfinite(loss) && recovered_in_a_row_ == 0;
  if (is_new_level) recent_.clear();
  if (is_new_level || recovered_in_a_row_ == static_cast<int>(min_history)) open_.reset();
}

std::optional<Spike> SpikeRule::observe(std::int64_t step, double loss) {
  if (open_) {
    wait_for_recovery(*open_, step, loss);
    return std::nullopt;
  }
  Spike spike = baseline();
  const double score = deviations(loss, spike);
  raised_since_ = score < raised ? std::nullopt : std::optional(raised_since_.value_or(step));
  high_in_a_row_ = score < high ? 0 : high_in_a_row_ + 1;
  if (score < extreme && high_in_a_row_ < high_steps) {
    // High losses are left out of the history. Otherwise an uneven rise would widen the spread until it went
    // unnoticed.
    if (score < high) remember(loss);
    return std::nullopt;
  }
  spike.step = raised_since_.value_or(step);
  spike.loss = loss;
  raised_since_.reset();
  high_in_a_row_ = recovered_in_a_row_ = 0;
  return open_ = spike;
}

}  // namespace ckpt::internal
