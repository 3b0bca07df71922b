#include "trainer/update_watch.hpp"

namespace ckpt::internal {

void UpdateWatch::rely_on_hook(bool may_skip) {
  is_excused_ = false;
  may_skip_ = may_skip;
}

void UpdateWatch::note_unannounced_update() {
  has_failed_ = true;
  warn_once();
}

void UpdateWatch::end_step() {
  missed_steps_ = is_announced_ || is_excused_ ? 0 : missed_steps_ + 1;
  is_announced_ = is_excused_ = false;
}

// One step without the call may be an update that was left out, which is no fault.
bool UpdateWatch::allows_overlap() {
  if (missed_steps_ > 1 && !may_skip_) warn_once();
  return missed_steps_ == 0 && !has_failed_;
}

void UpdateWatch::warn_once() {
  if (std::exchange(has_warned_, true)) return;
  log_.warn(
      "steps do not call before_update(), as when they are replayed from a CUDA graph, so saves copy at once "
      "and do not overlap; call before_update() before each update or replay");
}

}  // namespace ckpt::internal
