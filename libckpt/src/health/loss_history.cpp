#include "health/loss_history.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace ckpt::internal {
namespace {

constexpr std::size_t min_history = 20;
constexpr std::size_t long_window = 2000;

// These are distances from the median, in the standard deviations that normally distributed noise would have.
constexpr double deviations_to_90th = 1.28;
constexpr double raised_deviations = 2.5;
constexpr double high_deviations = 5;
constexpr double extreme_deviations = 15;
constexpr double wandering_deviations = 10;  // A loss around zero may drift this far in good health.

// The standard deviation counts as at least this fraction of the usual loss, so that a small wobble in a
// smooth curve is no spike.
constexpr double min_deviation = 0.02;

// To count as a divergence, the loss must rise by this many times its usual value, because harder data alone
// may double it. The smaller factor is enough if the rise undoes half of what the run has learned.
constexpr double divergent_growth = 1.5;
constexpr double least_divergent_growth = 1.2;

// The rise must also undo this share of what was learned, because a loss near zero may grow a hundredfold and
// still be tiny.
constexpr double divergent_share_of_learning = 0.25;

// A loss that starts at zero, as GRPO's does, gets this many steps to grow to its size.
constexpr double about_zero = 1e-6;
constexpr std::size_t history_from_zero = 300;

// In a noisy curve, one loss is a spike only if it rises this many times as far as any other has.
constexpr double beyond_largest = 10;

// Reorders the losses. The percents must ascend, because each search leaves out what lies below the last.
template <std::size_t... percents>
std::array<double, sizeof...(percents)> percentiles(std::span<double> losses) {
  auto from = losses.begin();
  const auto find = [&](std::size_t percent) {
    const auto place = losses.begin() + static_cast<std::ptrdiff_t>(losses.size() * percent / 100);
    std::nth_element(std::exchange(from, place), place, losses.end());
    return *place;
  };
  return {find(percents)...};
}

// Doubling means nothing for a negative loss, so there only what was learned counts.
double divergent_rise(double usual, double learned, bool has_learned) {
  const double most = divergent_growth * std::abs(usual);
  const double least = least_divergent_growth * std::max(usual, 0.0);
  return std::max(has_learned ? std::clamp(learned / 2, least, most) : most,
                  divergent_share_of_learning * learned);
}

}  // namespace

double median_of(std::span<const double> losses) {
  std::vector<double> sorted(losses.begin(), losses.end());
  std::ranges::replace_if(sorted, [](double it) { return !std::isfinite(it); }, HUGE_VAL);
  return percentiles<50>(sorted).front();
}

void LossHistory::add(double loss) {
  if (first_.size() < first_losses) {
    first_.push_back(loss);
    untrained_ = median_of(first_);
  }
  if (losses_.size() == long_window) losses_.pop_front();
  losses_.push_back(loss);
  if (++long_run_.age >= std::min(losses_.size() / 4, window)) look_back();
}

void LossHistory::start_level() {
  losses_.clear();
  long_run_ = {};
}

void LossHistory::set_first(std::vector<double> losses) {
  first_ = std::move(losses);
  untrained_ = first_.empty() ? unknown_loss : median_of(first_);
}

void LossHistory::look_back() {
  constexpr std::ptrdiff_t enough_to_show_a_tail = 10;
  std::vector<double> losses(losses_.begin(), losses_.end());
  const auto [least, largest] = std::ranges::minmax(losses);
  const auto [median, ninetieth] = percentiles<50, 90>(losses);
  long_run_ = {least < 0, largest > 0, (ninetieth - median) / deviations_to_90th};
  if (std::ranges::count_if(losses, [&](double it) { return it > median; }) >= enough_to_show_a_tail)
    long_run_.largest = largest;
}

Baseline LossHistory::baseline() const {
  if (losses_.size() < min_history) return {};
  if (std::abs(untrained_) < about_zero && losses_.size() < history_from_zero) return {};
  std::array<double, window> buffer{};
  const std::span recent = std::span(buffer).first(std::min(window, losses_.size()));
  std::copy(losses_.end() - std::ssize(recent), losses_.end(), recent.begin());
  const auto [usual, upper_quartile, ninetieth] = percentiles<50, 75, 90>(recent);
  const double size = std::abs(usual);
  Baseline it{.usual = usual, .spread = ninetieth - usual};
  const bool is_around_zero = long_run_.has_negative && long_run_.has_positive;
  it.is_smooth = it.spread < size / 2 && !is_around_zero;

  // Positive losses are compared by their logarithms, because their noise has a long upper tail.
  const double deviation = std::max(it.spread / deviations_to_90th, is_around_zero ? long_run_.deviation : 0);
  const auto level = [&](double deviations) {
    if (usual <= 0 || is_around_zero) return usual + deviations * std::max(deviation, min_deviation * size);
    return usual *
           std::exp(deviations * std::max(std::log1p(it.spread / usual) / deviations_to_90th, min_deviation));
  };
  const double learned = untrained_ - usual;
  const double wandering = long_run_.has_negative ? wandering_deviations * deviation : 0;
  it.has_learned = learned > size / 5;
  const double rise = std::max(divergent_rise(usual, learned, it.has_learned), wandering);
  if (rise == 0) return {};
  it.limit = std::max(upper_quartile, usual + rise);
  it.high = it.is_smooth ? std::min(level(high_deviations), it.limit) : it.limit;
  it.raised = std::min(level(raised_deviations), it.high);
  it.extreme = std::max(level(extreme_deviations), it.high);

  const auto high =
      static_cast<double>(std::ranges::count_if(recent, [&](double loss) { return loss > it.high; }));
  const auto count = static_cast<double>(recent.size());
  it.share_high = it.is_smooth ? std::max(high / count, 0.001) : (high + 1) / (count + 2);
  if (it.is_smooth) return it;
  // Deviations of the logarithm overstate the tail of a very noisy loss, once enough of it has been seen.
  const double least_extreme = recent.size() == window ? it.high : it.extreme;
  it.extreme =
      std::max(least_extreme, usual + beyond_largest * (long_run_.largest.value_or(HUGE_VAL) - usual));
  return it;
}

}  // namespace ckpt::internal
