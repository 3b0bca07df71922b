#pragma once

#include <cstdint>
#include <utility>

#include "base/log.hpp"

namespace ckpt::internal {

// Decides whether a save may overlap the next step. It may only if the step that has just ended called
// before_update(), because the next one is likely to do the same. A step that is replayed from a CUDA graph
// runs no hook, and so never calls it.
class UpdateWatch {
 public:
  explicit UpdateWatch(Log log) : log_(std::move(log)) {}

  void note_before_update() { is_announced_ = true; }
  bool is_announced() const { return is_announced_; }

  // Says that the optimizer's own hook calls before_update(). `may_skip` is true if the trainer leaves out
  // updates on purpose, as with a GradScaler.
  void rely_on_hook(bool may_skip);

  // An update has come without before_update() while a copy was open. No later save overlaps.
  void note_unannounced_update();

  void end_step();

  // Asked for a save at the end of a step. It warns once if the trainer seems never to call before_update().
  bool allows_overlap();

 private:
  void warn_once();

  Log log_;
  bool is_announced_ = false;
  // In its first step, a trainer without the hook has had no reason yet to call before_update().
  bool is_excused_ = true;
  bool may_skip_ = false;
  std::int64_t missed_steps_ = 0;  // How many steps in a row have not called it.
  bool has_failed_ = false;
  bool has_warned_ = false;
};

}  // namespace ckpt::internal
