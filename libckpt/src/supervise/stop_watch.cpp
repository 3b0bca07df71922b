#include "supervise/stop_watch.hpp"

#include <algorithm>
#include <utility>

namespace ckpt::internal {
namespace {

// A trainer that obeys the signal saves at most twice: at the step that was under way, and at the next. After
// more saves it is ignoring the signal, and is killed between two of them. If its saves follow each other
// without a gap, it is eventually killed during one.
constexpr std::int64_t saves_of_ignoring = 3;
constexpr std::int64_t saves_without_gap = 20;

}  // namespace

bool StopWatch::allows_kill(double now, const std::optional<Heartbeat>& leader, const Activity& activity) {
  if (leader && (!first_ || first_->token != leader->token)) {
    first_ = leader;
    work_ = leader->work;
  }
  const bool is_busy = leader && leader->is_busy;
  const bool has_worked = leader && std::exchange(work_, leader->work) != leader->work;
  // Rank 0 may be waiting for the files of other ranks.
  if (has_worked || ((is_busy || !leader) && activity.is_writing())) last_work_ = now;

  const std::int64_t saves = leader && first_ ? leader->saves - first_->saves : 0;
  if (saves >= (is_busy ? saves_without_gap : saves_of_ignoring)) return now - told_ >= grace_seconds_;
  return now - last_work_ >= (is_busy ? std::max(stuck_seconds_, grace_seconds_) : grace_seconds_);
}

}  // namespace ckpt::internal
