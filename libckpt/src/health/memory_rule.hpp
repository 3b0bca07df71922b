#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "ckpt/health.hpp"

// When memory calls for a snapshot. Pure: it is told the readings, the step and the time.
namespace ckpt::internal {

inline std::uint64_t minus(std::uint64_t a, std::uint64_t b) { return a > b ? a - b : 0; }

// One pool of memory: a GPU, a cgroup or the machine's RAM.
struct MemoryReading {
  std::uint64_t level = 0;     // now, between steps
  std::uint64_t peak = 0;      // within a step, which is what fails
  std::uint64_t capacity = 0;  // what this process can have
  std::uint64_t retries = 0;

  double pressure() const { return static_cast<double>(peak) / static_cast<double>(capacity); }
};

struct Moment {
  std::int64_t step = 0;
  double seconds = 0;
  double steps_until_safe = 0;  // until the next scheduled checkpoint would be durable
};

enum class Alarm : std::uint8_t { none, threshold, trend, retries, still_rising };

class MemoryRule {
 public:
  // Within `margin(capacity)` of the limit, the end may come at any step.
  using Margin = double (*)(double capacity);
  MemoryRule(const HealthOptions& options, Margin margin) : options_(options), margin_(margin) {}

  // Anything but `none` asks for a snapshot now.
  Alarm observe(const Moment& now, const MemoryReading& reading);

  bool is_raised() const { return snapshot_.has_value(); }

 private:
  struct Point {
    std::int64_t step;
    double free;      // above the level
    double headroom;  // above the peak
  };

  Alarm cause(const Moment& now, const MemoryReading& reading, double margin) const;
  bool trend_reaches_limit(const Moment& now, double margin) const;
  bool needs_another_snapshot(const Point& last, double margin) const;

  const HealthOptions& options_;
  Margin margin_;
  std::deque<Point> history_;
  std::optional<std::uint64_t> retries_;
  std::int64_t readings_with_retries_ = 0;
  std::optional<Point> snapshot_;
  Moment last_trouble_;
};

// Whether halving the micro-batch is worth it. It can only free a step's working memory, the peak above the
// level, so it is repeated only while that keeps falling.
class ShrinkRule {
 public:
  bool should_shrink(const MemoryReading& reading, bool already_reduced);

 private:
  std::optional<std::uint64_t> working_memory_;
};

}  // namespace ckpt::internal
