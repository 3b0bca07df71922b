#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "ckpt/health.hpp"

// Rules that decide when memory use calls for a snapshot. They do no I/O: the caller gives them the readings,
// the step and the time.
namespace ckpt::internal {

inline std::uint64_t minus(std::uint64_t a, std::uint64_t b) { return a > b ? a - b : 0; }

// A reading of one pool of memory, in bytes. A pool is a GPU, a cgroup or the machine's RAM.
struct MemoryReading {
  std::uint64_t level = 0;     // The use now, between steps.
  std::uint64_t peak = 0;      // The highest use within a step, which is where memory runs out.
  std::uint64_t capacity = 0;  // The most that this process can have.
  std::uint64_t retries = 0;

  // How far the level can rise before it splits a cached block that a step needs whole, and that the device
  // has no room to replace. It is empty if that can't happen.
  std::optional<std::uint64_t> room_in_fragments{};

  double pressure() const { return static_cast<double>(peak) / static_cast<double>(capacity); }
};

// The point in training at which a reading is taken.
struct Moment {
  std::int64_t step = 0;
  double seconds = 0;
  double steps_until_safe = 0;  // The steps until the next scheduled checkpoint would be durable.
};

enum class Alarm : std::uint8_t { none, threshold, trend, retries, still_rising, fragmentation };

// Raises an alarm when one pool passes the threshold, is rising toward its limit, or keeps its allocator
// retrying. Once raised, it asks for more snapshots only if memory keeps rising, and it clears after a
// cooldown without trouble.
class MemoryRule {
 public:
  // Within `margin(capacity)` bytes of the limit, memory may run out at any step.
  using Margin = double (*)(double capacity);
  MemoryRule(HealthOptions options, Margin margin) : options_(std::move(options)), margin_(margin) {}

  // Any result other than `none` asks for a snapshot now.
  Alarm observe(const Moment& now, const MemoryReading& reading);

  bool is_raised() const { return snapshot_.has_value(); }

 private:
  struct Point {
    std::int64_t step;
    double free;      // The capacity minus the level.
    double headroom;  // The capacity minus the peak.
  };

  Alarm cause(const Moment& now, const MemoryReading& reading, double margin) const;
  bool trend_reaches_limit(const Moment& now, double margin) const;
  bool needs_another_snapshot(const Point& last, double margin) const;

  HealthOptions options_;
  Margin margin_;
  std::deque<Point> history_;
  std::optional<std::uint64_t> retries_;
  std::int64_t readings_with_retries_ = 0;
  // The reading at the last snapshot. It is set exactly while the alarm is raised.
  std::optional<Point> snapshot_;
  Moment last_trouble_;
};

// Detects a leak that splits the cached blocks that a step's activations reuse. Such a leak can end a run
// well under the threshold. A full cache alone is healthy, so this rule looks only at the trend.
class FragmentationRule {
 public:
  explicit FragmentationRule(const HealthOptions& options);
  Alarm observe(const Moment& now, MemoryReading reading);
  bool is_raised() const { return rule_.is_raised(); }

  // Emptying the cache now makes the leak take fresh memory instead of splitting a block. That can keep a run
  // alive step after step, so snapshots become rarer the longer it goes on.
  bool wants_empty_cache() const { return streak_ > 0; }

 private:
  MemoryRule rule_;
  std::int64_t streak_ = 0;  // How many readings in a row have called for a snapshot.
  std::int64_t next_alarm_ = 1;
};

// Decides whether to halve the micro-batch. Halving can free only a step's working memory, which is the peak
// minus the level, so it is repeated only while that keeps falling.
class ShrinkRule {
 public:
  bool should_shrink(const MemoryReading& reading, bool already_reduced);

 private:
  std::optional<std::uint64_t> working_memory_;
};

}  // namespace ckpt::internal
