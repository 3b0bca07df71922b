#pragma once

#include <optional>
#include <string>

#include "base/context.hpp"
#include "ckpt/store.hpp"

namespace ckpt::internal {

// Returns the last good checkpoint of the live line from before that step, or an empty string.
std::string checkpoint_before_step(const Context& context, std::int64_t step);

// Tries whether a run gets further from an earlier checkpoint than the one whose starts keep failing.
//
// Invariant: that checkpoint is pinned for as long as it may have to come back, so no policy deletes it.
class StepBack {
 public:
  explicit StepBack(const Context& context) : context_(context) {}

  bool is_trying() const { return stuck_.has_value(); }
  bool has_moved() const { return has_moved_; }

  // Rolls back one checkpoint further than before. Returns false if that has been done twice, or can't be.
  bool go_back(const CheckpointInfo& stuck);

  // These end the attempt, if there is one. keep() stays on the new line, and undo() returns to the old one.
  void keep();
  void undo();

 private:
  bool is_for_this_host() const;

  const Context& context_;
  std::optional<CheckpointInfo> stuck_;
  std::int64_t step_ = 0;  // The step of the checkpoint that was tried last.
  int tries_ = 0;
  bool has_pinned_ = false;
  bool has_moved_ = false;
};

}  // namespace ckpt::internal
