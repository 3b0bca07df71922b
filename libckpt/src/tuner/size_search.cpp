#include "tuner/size_search.hpp"

#include <algorithm>
#include <ranges>

namespace ckpt::internal {
namespace {

// Bisection stops within 1/16 of the size. A finer answer would be lost in the memory headroom, and each
// trial costs whole training steps.
constexpr std::int64_t search_resolution = 16;

}  // namespace

double SizeSearch::best_rate() const { return std::ranges::max(rates_ | std::views::values); }

std::optional<std::int64_t> SizeSearch::next() const {
  if (rates_.empty()) return too_large_ ? std::nullopt : std::optional(min_size_);
  const auto [size, rate] = *rates_.rbegin();
  if (size == max_size_ || rate < (1 - max_slowdown_) * best_rate()) return std::nullopt;
  if (!too_large_) return std::min(2 * size, max_size_);
  if (*too_large_ - size <= std::max<std::int64_t>(size / search_resolution, 1)) return std::nullopt;
  return (size + *too_large_) / 2;
}

void SizeSearch::observe(std::int64_t size, std::optional<double> rate) {
  if (rate) {
    rates_[size] = *rate;
  } else {
    too_large_ = size;
  }
}

std::optional<std::int64_t> SizeSearch::best() const {
  std::optional<std::int64_t> best;
  for (const auto& [size, rate] : rates_) {
    if (rate >= (1 - max_slowdown_) * best_rate()) best = size;
  }
  return best;
}

}  // namespace ckpt::internal
