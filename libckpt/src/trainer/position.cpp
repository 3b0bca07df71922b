#include "trainer/position.hpp"

#include <algorithm>
#include <utility>

#include "formats/fail.hpp"
#include "save/rules.hpp"

namespace ckpt::internal {

void complete(StepInfo& info, SideFaults& faults) {
  if (const auto fill_in = std::exchange(info.complete, nullptr))
    faults.pass_over("a step's loss and metrics could not be read, and are left out", [&] { fill_in(info); });
  if (const auto rate = std::exchange(info.learning_rate, std::nullopt))
    info.metrics["learning_rate"] = *rate;
  if (const auto norm = std::exchange(info.grad_norm, std::nullopt)) info.metrics["grad_norm"] = *norm;
}

void Position::restart(const Metadata& restored) {
  at_ = restored.at;
  at_->world_size = world_size_;
  saved_ = at_;
  info_ = {.loss = restored.loss, .metrics = restored.metrics};
  latest_step_ = restored.at.step;
}

void Position::check(const Progress& at) const {
  check_counts(at);
  check_order(at, latest_step_, directory_, "go on from what resume() returns, or roll back first");
  if (is_past_open_step(at)) return;
  fail(ErrorCode::invalid_state,
       "the step after {} was begun and not finished, and half a step is never saved; call at.advance() "
       "after the optimizer's step",
       *open_step_);
}

std::optional<std::int64_t> Position::batch_size_until(const Progress& at) const {
  const Progress before = at_.value_or(Progress{});
  if (open_step_ || at.step != before.step + 1 || at.samples <= before.samples) return std::nullopt;
  return (at.samples - before.samples) / std::max<std::int64_t>(at.world_size, 1);
}

void Position::move_to(const Progress& at) {
  if (is_other_step(at)) info_ = {};
  at_ = at;
  at_->world_size = world_size_;
  at_->rank = 0;
  open_step_.reset();
}

// A resume from this step's checkpoint makes the same skip, so the new place needs no save of its own.
void Position::skip_to(const Progress& at) {
  const bool is_saved = !has_moved_since_save();
  move_to(at);
  if (is_saved) saved_ = at_;
}

void Position::add_info(const SaveOptions& options) {
  complete(info_, faults_);
  if (options.loss) info_.loss = options.loss;
  for (const auto& [name, value] : options.metrics) info_.metrics[name] = value;
}

const StepInfo& Position::completed_info() {
  complete(info_, faults_);
  return info_;
}

void Position::note_saved(bool by_all_ranks) {
  latest_step_ = at_->step;
  if (by_all_ranks) saved_ = at_;
}

}  // namespace ckpt::internal
