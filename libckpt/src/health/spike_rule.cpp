#include "health/spike_rule.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

namespace ckpt::internal {
namespace {

// Evidence is the logarithm of how much likelier the losses are in a spike, where this share of them is high,
// than in good health. Three high losses of a smooth curve are enough, and about ten of a noisy one.
constexpr double share_high_in_spike = 0.9;
constexpr double enough_evidence = 20;

// These are numbers of losses. A spike has passed once the last `calm_losses` are back to normal. Until then
// it is judged every `judged_losses`. If the loss is still falling, or has overshot, the verdict waits until
// `patient_losses` have been seen.
constexpr std::size_t overshoot_losses = 5;
constexpr std::size_t calm_losses = 20;
constexpr std::size_t judged_losses = 50;
constexpr std::int64_t patient_losses = 200;

// A spike that has lasted for this many steps since a window of skipped data is a divergence.
constexpr std::int64_t steps_after_window = 5;

// After this many steps even a diverged run's losses count as usual, so that what follows is seen.
constexpr std::int64_t longest_spike = 1000;

// A slow rise is measured over `most_marks` windows. A noisy curve must rise this many times as far as a
// smooth one.
constexpr std::size_t most_marks = 20;
constexpr double noisy_slow_rise = 20;

bool exceeds(double loss, double level) { return !std::isfinite(loss) || loss > level; }

template <typename Test>
double share_of(std::span<const double> losses, Test test) {
  return static_cast<double>(std::ranges::count_if(losses, test)) / static_cast<double>(losses.size());
}

double share_above(std::span<const double> losses, double level) {
  return share_of(losses, [&](double it) { return exceeds(it, level); });
}

}  // namespace

// A small lasting shift, such as new data causes, counts as recovered.
bool has_recovered(double loss, const Spike& spike) {
  return !exceeds(loss, std::max(spike.high, spike.usual + std::abs(spike.usual) / 2));
}

std::optional<SpikeNews> SpikeRule::observe(std::int64_t step, double loss) {
  if (open_) return follow(*open_, step, loss);
  if (const auto news = look_for_spike(step, loss)) return news;
  return suspects_ ? std::nullopt : look_for_slow_rise(step);
}

void SpikeRule::resume_spike(const Spike& spike) {
  suspects_.reset();
  open_ = {spike, history_.baseline()};
}

SpikeNews SpikeRule::open(SpikeNews::Kind kind, std::int64_t step, double loss, const Baseline& baseline) {
  const Spike spike{step,
                    loss,
                    baseline.usual,
                    baseline.spread,
                    baseline.high,
                    baseline.limit,
                    kind == SpikeNews::Kind::diverged};
  open_ = {spike, baseline};
  suspects_.reset();
  raised_since_.reset();
  return {kind, spike, true};
}

std::optional<SpikeNews> SpikeRule::look_for_spike(std::int64_t step, double loss) {
  const Baseline baseline = suspects_ ? suspects_->baseline : history_.baseline();
  raised_since_ = exceeds(loss, baseline.raised) ? std::optional(raised_since_.value_or(step)) : std::nullopt;
  const bool is_high = exceeds(loss, baseline.high);
  if (!is_high && !suspects_) {
    history_.add(loss);
    return std::nullopt;
  }
  Suspects& suspects = suspects_ ? *suspects_ : suspects_.emplace(baseline, raised_since_.value_or(step));
  suspects.losses.push_back(loss);
  suspects.evidence += is_high ? std::log(share_high_in_spike / baseline.share_high)
                               : std::log((1 - share_high_in_spike) / (1 - baseline.share_high));
  if (exceeds(loss, baseline.extreme) || suspects.evidence >= enough_evidence)
    return open(SpikeNews::Kind::begun, suspects.since, loss, baseline);
  if (suspects.evidence > 0 && suspects.losses.size() < LossHistory::window) return std::nullopt;
  for (const double it : suspects.losses) history_.add(it);
  suspects_.reset();
  return std::nullopt;
}

// The baseline follows a slow rise, so it is compared with earlier ones. Only a run that had learned counts:
// the loss of a critic or a generator may well grow from the start.
std::optional<SpikeNews> SpikeRule::look_for_slow_rise(std::int64_t step) {
  if (!marks_.empty() && step - marks_.back().step < static_cast<std::int64_t>(LossHistory::window))
    return std::nullopt;
  const Baseline now = history_.baseline();
  if (std::isnan(now.usual)) return std::nullopt;
  if (marks_.size() == most_marks) marks_.pop_front();
  marks_.push_back({step, now});
  const Baseline best =
      std::ranges::min(marks_, {}, [](const Mark& it) { return it.baseline.usual; }).baseline;
  const double allowed = (best.limit - best.usual) * (best.is_smooth ? 1 : noisy_slow_rise);
  if (!best.has_learned || now.usual <= best.usual + allowed) return std::nullopt;
  const auto last_low = std::find_if(marks_.rbegin(), marks_.rend(), [&](const Mark& it) {
    return it.baseline.usual <= best.usual + best.spread;
  });
  const std::int64_t since = last_low->step - static_cast<std::int64_t>(LossHistory::window);
  marks_.clear();
  return open(SpikeNews::Kind::diverged, std::max<std::int64_t>(since, 1), now.usual, best);
}

std::optional<SpikeNews> SpikeRule::follow(OpenSpike& open, std::int64_t step, double loss) {
  if (open.losses.size() == judged_losses) open.losses.erase(open.losses.begin());
  open.losses.push_back(loss);
  ++open.count;
  const std::span<const double> losses = open.losses;
  Spike spike = open.spike;
  if (has_recovered(loss, spike)) history_.add(loss);
  if (open.baseline.is_smooth && losses.size() >= overshoot_losses)
    open.has_overshot |= exceeds(median_of(losses.last(overshoot_losses)), spike.limit);

  const std::int64_t window = step - steps_after_window;
  if (window_steps_.contains(window) && last_step_before(spike) <= window && open.baseline.is_smooth &&
      exceeds(loss, spike.limit) && !std::exchange(open.spike.has_diverged, true))
    return SpikeNews{SpikeNews::Kind::diverged, open.spike};

  const auto is_up = [&](double it) { return !has_recovered(it, spike); };
  if (losses.size() >= calm_losses &&
      share_of(losses.last(calm_losses), is_up) <= 2 * open.baseline.share_high &&
      (open.baseline.is_smooth || share_above(losses, open.baseline.extreme) == 0)) {
    open_.reset();
    if (!std::exchange(spike.has_diverged, false)) return std::nullopt;
    return SpikeNews{SpikeNews::Kind::recovered_from_divergence, spike};
  }
  if (step - spike.step > longest_spike && std::isfinite(loss) && is_up(loss) &&
      (spike.has_diverged || open.count > patient_losses)) {
    accept_new_level(open.losses);
    return std::nullopt;
  }
  const bool is_due = !spike.has_diverged && open.count % static_cast<std::int64_t>(judged_losses) == 0;
  return is_due ? judge(open) : std::nullopt;
}

// Harder data lifts the loss at once, and by little. A divergence goes far up, or goes on climbing until it
// does. It may then settle lower, where the model has forgotten what it knew.
std::optional<SpikeNews> SpikeRule::judge(OpenSpike& open) {
  Spike& spike = open.spike;
  const std::span<const double> losses = open.losses;
  const double earlier = median_of(losses.first(judged_losses / 2)),
               later = median_of(losses.last(judged_losses / 2));
  // A classifier whose weights have blown up gets most samples exactly right, and a few enormously wrong.
  const bool is_far = share_above(losses, spike.limit) >= 0.4 + 1.5 * open.baseline.share_high ||
                      (!open.baseline.is_smooth && share_above(losses, open.baseline.extreme) >= 0.05);
  const bool is_coming_back = later - spike.usual < 0.8 * (earlier - spike.usual);
  const bool is_climbing = later > earlier + std::max(spike.spread, std::abs(spike.usual) / 100);
  const bool is_late = open.count >= patient_losses;

  spike.has_diverged =
      is_far ? is_late || !is_coming_back : is_late && open.has_overshot && !has_recovered(later, spike);
  if (spike.has_diverged) return SpikeNews{SpikeNews::Kind::diverged, spike};
  if (!is_far && !is_climbing && (is_late || !open.has_overshot)) accept_new_level(open.losses);
  return std::nullopt;
}

void SpikeRule::accept_new_level(const std::vector<double>& losses) {
  history_.start_level();
  for (const double loss : losses) {
    if (std::isfinite(loss)) history_.add(loss);
  }
  marks_.clear();
  open_.reset();
}

}  // namespace ckpt::internal
