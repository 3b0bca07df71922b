#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace ckpt::internal {

// Which batch size to try next. Pure: it doubles until a size does not fit, then bisects.
class SizeSearch {
 public:
  SizeSearch(std::int64_t min_size, std::int64_t max_size, double max_slowdown)
      : min_size_(min_size), max_size_(max_size), max_slowdown_(max_slowdown) {}

  std::optional<std::int64_t> next() const;

  // `rate` is in samples per second; nothing if the size does not fit.
  void observe(std::int64_t size, std::optional<double> rate);

  // The largest size that is about as fast as the fastest. Nothing if none fits.
  std::optional<std::int64_t> best() const;

  std::int64_t largest_fit() const { return rates_.empty() ? 0 : rates_.rbegin()->first; }

 private:
  double best_rate() const;

  std::int64_t min_size_;
  std::int64_t max_size_;
  double max_slowdown_;
  std::map<std::int64_t, double> rates_;
  std::optional<std::int64_t> too_large_;
};

}  // namespace ckpt::internal
