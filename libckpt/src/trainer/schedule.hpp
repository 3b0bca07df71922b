#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "ckpt/manager.hpp"
#include "trainer/overhead_budget.hpp"

namespace ckpt::internal {

// Decides when a save is due. It reads no clock and does no I/O: the caller passes in the progress and the
// time.
class Schedule {
 public:
  explicit Schedule(const Options& options) : options_(options), budget_(options.max_overhead) {}

  void restart(const Progress& at, double seconds);

  // These three return the reason for a save, or an empty string if none is due. The clock is checked
  // separately, because each rank has its own and the ranks must then agree.
  std::string due_after_step(const Progress& at, double seconds, std::int64_t major_every);
  std::string due_by_clock(double seconds) const;
  std::string due_for_epoch(const Progress& at) const;

  void note_save(double seconds);
  OverheadBudget& budget() { return budget_; }

  // A save in the middle of a step is no place to resume from, so another is due at the next step boundary.
  void repeat_save(std::string reason, Kind kind = Kind::minor) {
    repeat_ = std::move(reason);
    if (kind == Kind::major) repeat_kind_ = kind;
  }
  Kind repeat_kind() const { return repeat_kind_; }
  const std::string& due_as_repeat() const { return repeat_; }

  // Call this only for a save at a point where the epoch's closing work, such as a scheduler's step, is sure
  // to be done.
  void note_epoch_saved(const Progress& at) { saved_epoch_ = at.epoch; }

  // Returns the number of steps until the next scheduled save would be durable, or infinity if saves are
  // scheduled neither by steps nor by time.
  double steps_until_safe(const Progress& at, double seconds, double save_seconds) const;

 private:
  const Options& options_;
  OverheadBudget budget_;
  std::int64_t step_ = 0;
  std::int64_t saved_epoch_ = 0;
  double saved_seconds_ = 0;
  double step_ended_ = 0;
  double step_seconds_ = 0;
  std::string repeat_;
  Kind repeat_kind_ = Kind::minor;
};

}  // namespace ckpt::internal
