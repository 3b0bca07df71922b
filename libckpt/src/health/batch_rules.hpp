#pragma once

#include <cstdint>
#include <optional>

#include "health/memory_rule.hpp"

// Rules that decide when the micro-batch is halved, and when it may grow again. They do no I/O.
namespace ckpt::internal {

// Judges one pool. Halving can free only a step's working memory, so that must be what fills the pool.
class ShrinkRule {
 public:
  explicit ShrinkRule(double threshold) : threshold_(threshold) {}

  // Called with every reading. Returns whether to halve.
  bool observe(const MemoryReading& reading, Alarm alarm);

  // Whether the pool would have stayed under the threshold with twice a step's working memory.
  bool has_room_to_double() const { return has_room_to_double_; }
  void note_growth() { working_when_halved_.reset(); }

 private:
  bool is_step_the_cause(const MemoryReading& reading, Alarm alarm) const;

  double threshold_;
  std::uint64_t most_free_ = 0;  // Between steps, at any time so far.
  std::optional<std::uint64_t> working_when_halved_;
  std::uint64_t step_working_ = 0;  // The last working memory that may depend on the micro-batch.
  bool has_room_to_double_ = true;
};

// Measures how long all pools have had room for a larger micro-batch. The wait doubles with each growth, so
// that rare large batches can't make the size swing for ever.
class GrowRule {
 public:
  explicit GrowRule(const HealthOptions& options)
      : seconds_(options.cooldown_seconds), steps_(std::max<std::int64_t>(options.cooldown_steps, 2)) {}

  void observe(const Moment& now, bool has_room);

  // Returns true once for each full wait with room.
  bool asks_to_grow(const Moment& now);
  // Half the wait is enough to agree with another rank, whose clock may have started a little earlier.
  bool agrees_to_grow(const Moment& now) const { return has_waited(room_since_, now, 0.5); }

  // Returns true once for each full wait without room. A high-water mark never falls, so only a new one can
  // show that steps have become smaller.
  bool asks_for_new_marks(const Moment& now);

  void note_new_size(bool has_grown);

 private:
  bool restart_if_over(std::optional<Moment>& wait, const Moment& now) const;
  bool has_waited(const std::optional<Moment>& since, const Moment& now, double share) const;

  double seconds_;
  std::int64_t steps_;
  std::optional<Moment> room_since_;
  std::optional<Moment> waiting_since_;
  std::optional<Moment> full_since_;
};

}  // namespace ckpt::internal
