#pragma once

#include <cstdint>
#include <string>

#include "ckpt/manager.hpp"

namespace ckpt::internal {

// When a save is due. Pure: it is told the progress and the time.
class Schedule {
 public:
  explicit Schedule(const Options& options) : options_(options) {}

  void restart(const Progress& at, double seconds);

  // The reason for a save after this step; empty if none is due.
  std::string due_after_step(const Progress& at, double seconds, std::int64_t major_every);
  std::string due_by_clock(double seconds) const;  // apart, since each rank has its own
  std::string due_for_epoch(const Progress& at) const;

  void note_save(double seconds) { saved_seconds_ = seconds; }

  // Only for a save at a point where the epoch's closing work, such as a scheduler's step, is surely done.
  void note_epoch_saved(const Progress& at) { saved_epoch_ = at.epoch; }

  // Until the next scheduled save would be durable; infinite if none is foreseen.
  double steps_until_safe(const Progress& at, double seconds, double save_seconds) const;

 private:
  const Options& options_;
  std::int64_t step_ = 0;
  std::int64_t saved_epoch_ = 0;
  double saved_seconds_ = 0;
  double step_ended_ = 0;
  double step_seconds_ = 0;
};

}  // namespace ckpt::internal
