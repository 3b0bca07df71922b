#pragma once

#include <optional>

#include "ckpt/manager.hpp"
#include "fs/file_system.hpp"
#include "trainer/side_faults.hpp"

namespace ckpt::internal {

// Reads what is costly to read, and turns the named fields into metrics.
void complete(StepInfo& info, SideFaults& faults);

// What an adapter has seen happen to the tracked state since the Manager's last call.
struct StateChanges {
  bool is_mid_step = false;        // Training could not go on exactly from a checkpoint that is saved now.
  bool has_other_weights = false;  // The weights have changed, and the step has not.
};

// The trainer's place in the run: the last step boundary, what was measured there, and how much of it is
// saved.
//
// Invariant: at() is always a step boundary, and is never before the latest checkpoint. A step that
// has begun and not finished is remembered, because half a step must never be saved.
class Position {
 public:
  Position(Path directory, int world_size, SideFaults& faults)
      : directory_(std::move(directory)), world_size_(world_size), faults_(faults) {}

  // This is empty until the first resume, step or save.
  const std::optional<Progress>& at() const { return at_; }

  // Goes to the checkpoint that was restored.
  void restart(const Metadata& restored);

  // Throws if `at` is not a place that may be saved next.
  void check(const Progress& at) const;
  bool is_other_step(const Progress& at) const { return !at_ || at_->step != at.step; }
  // Returns this rank's batch size, if `at` is exactly one step ahead, counts samples and ran in one piece.
  std::optional<std::int64_t> batch_size_until(const Progress& at) const;
  void move_to(const Progress& at);
  // Goes to a later place in the data, at the same step.
  void skip_to(const Progress& at);

  // The loss and the metrics of this step.
  void set_info(const StepInfo& info) { info_ = info; }
  void add_info(const SaveOptions& options);
  const StepInfo& completed_info();

  // The open step is the boundary after which run_micro_batches() has begun a step.
  const std::optional<std::int64_t>& open_step() const { return open_step_; }
  void begin_step(std::int64_t after) { open_step_ = after; }
  void abandon_step() { open_step_.reset(); }
  bool is_past_open_step(const Progress& at) const { return !open_step_ || at.step > *open_step_; }

  // Whether the tracked state is no longer that of step 0, as far as the Manager has been told.
  bool has_trained() const { return open_step_ || (at_ && at_->step > 0); }

  std::int64_t latest_step() const { return latest_step_; }
  void note_saved(bool by_all_ranks);
  void note_saved_by_all_at(const Progress& at) { saved_ = at; }
  void note_save_failed() { saved_.reset(); }
  bool is_step_saved(std::int64_t step) const { return saved_ && saved_->step == step; }
  bool has_unsaved_step() const { return saved_ ? saved_->step != at_->step : at_->step > 0; }
  // Unlike the one above, this also sees a change of epoch within one step.
  bool has_moved_since_save() const { return at_ != saved_.value_or(Progress{.world_size = world_size_}); }

 private:
  Path directory_;
  int world_size_;
  SideFaults& faults_;
  std::optional<Progress> at_;
  StepInfo info_;
  std::optional<std::int64_t> open_step_;
  std::optional<Progress> saved_;  // The last save by all ranks, unless it is known to have failed.
  std::int64_t latest_step_ = 0;   // The last save of any kind.
};

}  // namespace ckpt::internal
