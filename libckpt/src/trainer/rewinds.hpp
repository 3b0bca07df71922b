#pragma once

#include <optional>

#include "health/windows.hpp"
#include "ranks/leader_log.hpp"
#include "state/tracked.hpp"

namespace ckpt::internal {

// Moves the trainer's position past the windows of data that its run leaves out, and checks that the trainer
// follows a skip or a rewind. All ranks have the same windows, so they skip at the same step with no message.
//
// Invariant: a checkpoint that after_step() saves has the position and the generators from before the skip,
// and a resume from it makes the same skip. So the run is the same whether or not it was killed there.
class Rewinds {
 public:
  Rewinds(const Context& context, const Team& team, Tracked& tracked)
      : context_(context), team_(team), tracked_(tracked) {}

  // The trainer has resumed on a line with these windows.
  void restart(Windows windows);

  // If the next batch of `at` is left out, this seeds the global generators anew and returns the position to
  // go on from. `before` is the position of the step before, if there was one.
  std::optional<Progress> skip(const Progress& at, const std::optional<Progress>& before = {});

  // The position that the last skip started from, if the last call of skip() made one.
  const std::optional<Progress>& skipped_from() const { return skipped_from_; }

  std::int64_t skipped_steps() const;

  void note_rewind(std::int64_t from_step, std::int64_t to_step) { rewind_ = {from_step, to_step}; }

  // Throws ErrorCode::invalid_state if `at` ignores the last skip or rewind.
  void check_is_followed(const Progress& at);

 private:
  struct Rewind {
    std::int64_t from_step;
    std::int64_t to_step;
  };

  const Context& context_;
  const Team& team_;
  Tracked& tracked_;
  Windows windows_;
  std::optional<Progress> skipped_from_;
  // These two are set until a later step has followed them.
  std::optional<Window> skipped_;
  std::optional<Rewind> rewind_;
};

}  // namespace ckpt::internal
