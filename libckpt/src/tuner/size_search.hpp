#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace ckpt::internal {

// Chooses the batch size to try next, and runs nothing itself. It doubles the size until one does not fit,
// and then bisects. It stops early when a larger size is too much slower than the fastest.
class SizeSearch {
 public:
  SizeSearch(std::int64_t min_size, std::int64_t max_size, double max_slowdown)
      : min_size_(min_size), max_size_(max_size), max_slowdown_(max_slowdown) {}

  // Returns nothing when the search is over.
  std::optional<std::int64_t> next() const;

  // `rate` is in samples per second, and is empty if the size does not fit.
  void observe(std::int64_t size, std::optional<double> rate);

  // Returns the largest size that is about as fast as the fastest, or nothing if no size fits.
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
