#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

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

  // How far the level can rise before it cuts into a cached block that a step needs whole, and that the
  // device has no room to replace. Empty where that can't happen.
  std::optional<std::uint64_t> room_in_fragments{};

  double pressure() const { return static_cast<double>(peak) / static_cast<double>(capacity); }
};

struct Moment {
  std::int64_t step = 0;
  double seconds = 0;
  double steps_until_safe = 0;  // until the next scheduled checkpoint would be durable
};

enum class Alarm : std::uint8_t { none, threshold, trend, retries, still_rising, fragmentation };

class MemoryRule {
 public:
  // Within `margin(capacity)` of the limit, the end may come at any step.
  using Margin = double (*)(double capacity);
  MemoryRule(HealthOptions options, Margin margin) : options_(std::move(options)), margin_(margin) {}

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

  HealthOptions options_;
  Margin margin_;
  std::deque<Point> history_;
  std::optional<std::uint64_t> retries_;
  std::int64_t readings_with_retries_ = 0;
  std::optional<Point> snapshot_;
  Moment last_trouble_;
};

// A leak can end a run well under the threshold, by splitting the blocks that its activations reuse. A full
// cache alone is healthy, so this goes only by the trend.
class FragmentationRule {
 public:
  explicit FragmentationRule(const HealthOptions& options);
  Alarm observe(const Moment& now, MemoryReading reading);
  bool is_raised() const { return rule_.is_raised(); }

  // Emptying the cache now lets the leak take fresh memory instead. That can keep a run alive step after
  // step, and the longer it has, the fewer of those steps get a snapshot.
  bool wants_empty_cache() const { return streak_ > 0; }

 private:
  MemoryRule rule_;
  std::int64_t streak_ = 0;  // readings in a row that were due
  std::int64_t next_alarm_ = 1;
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
