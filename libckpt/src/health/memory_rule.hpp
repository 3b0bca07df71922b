#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "ckpt/health.hpp"
#include "health/memory_reading.hpp"

// Rules that decide when memory use calls for a snapshot. They do no I/O: the caller gives them the readings,
// the step and the time.
namespace ckpt::internal {

enum class Alarm : std::uint8_t { none, threshold, trend, retries, still_rising, fragmentation };

// Raises an alarm when one pool passes the threshold, is rising toward its limit, or keeps its allocator
// retrying. Once raised, it asks for more snapshots only if memory keeps rising, and it clears after a
// cooldown without trouble.
//
// If use falls back by itself, as after a garbage collection or when another job leaves, the height that it
// had reached becomes familiar, and raises no second alarm. A height that was reached through another job's
// memory still raises an alarm when this job's own use gets there.
class MemoryRule {
 public:
  // Within `margin(capacity)` bytes of the limit, memory may run out at any step.
  using Margin = double (*)(double capacity);
  MemoryRule(HealthOptions options, Margin margin) : options_(std::move(options)), margin_of_(margin) {}

  // Any result other than `none` asks for a snapshot now.
  Alarm observe(const Moment& now, const MemoryReading& reading);

  bool is_raised() const { return is_raised_; }

  // Called when the micro-batch size has changed, since earlier steps then say nothing about the next.
  void forget_working_memory();

 private:
  struct Point {
    std::int64_t step;
    double free;      // The capacity minus the level.
    double headroom;  // The capacity minus the peak.
  };

  // A rise that has raised an alarm and has not fallen back.
  struct Climb {
    Point snapshot;  // The reading at its last snapshot.
    double least_free;
    double least_headroom;
    double working;  // The most working memory that a step has taken.
    double highest_peak;
  };

  struct Height {
    double headroom;
    double peak;
  };

  void add_to_history(const Moment& now, const MemoryReading& reading);
  void follow_climb(Climb& climb);
  void end_climb(const Climb& climb);
  Alarm cause(const Moment& now, const MemoryReading& reading) const;
  bool is_familiar() const;
  bool keeps_retrying() const;
  bool trend_reaches_limit(double steps_ahead) const;
  bool needs_another_snapshot(const Point& last) const;

  HealthOptions options_;
  Margin margin_of_;
  double capacity_ = 0;
  double margin_ = 0;
  std::deque<Point> history_;
  std::optional<std::uint64_t> retries_;
  std::int64_t readings_with_retries_ = 0;
  bool is_raised_ = false;
  std::optional<Climb> climb_;
  std::optional<Height> familiar_;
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
  std::uint64_t highest_level_ = 0;
  std::uint64_t largest_fall_ = 0;
  std::optional<std::uint64_t> last_room_;
  std::int64_t streak_ = 0;  // How many readings in a row have called for a snapshot.
  std::int64_t next_alarm_ = 1;
};

}  // namespace ckpt::internal
