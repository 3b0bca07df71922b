#include "supervise/step_back.hpp"

#include <utility>

#include "base/names.hpp"
#include "mirror/backend.hpp"
#include "store/state.hpp"
#include "supervise/command_run.hpp"

namespace ckpt::internal {
namespace {

constexpr int most_steps_back = 2;

}  // namespace

std::string checkpoint_before_step(const Context& context, std::int64_t step) {
  try {
    return last_good_until(Catalog(context), step - 1).id;
  } catch (const Error&) {
    return {};
  }
}

// Each host of a job may have a supervisor of its own. Rank 0's rolls back, and the others only start again.
bool StepBack::is_for_this_host() const {
  const auto writer = read_writer(context_);
  return writer && writer->host.name == context_.host.name;
}

bool StepBack::go_back(const CheckpointInfo& stuck) {
  if (!stuck_) step_ = stuck_.emplace(stuck).step;
  if (tries_++ == most_steps_back) return false;
  try {
    if (!is_for_this_host()) return true;
    const std::string id = checkpoint_before_step(context_, step_);
    if (id.empty()) return false;
    const auto store = run_backend(context_);
    if (!has_pinned_ && !store->find(stuck_->id).pinned)
      has_pinned_ = store->set_pinned(stuck_->id, true).pinned;
    step_ = store->rollback(id, false).latest.step;
    has_moved_ = true;
    report(context_, "step-back", fmt::format("the starts from {} keep failing; trying {}", stuck_->id, id));
    return true;
  } catch (const Error& error) {
    context_.log.warn("can't step back: {}", error.what());
    // The rollback may have failed only at its last sync.
    has_moved_ |= last_good_checkpoint(context_).value_or(stuck).id != stuck.id;
    return false;
  }
}

void StepBack::keep() {
  try {
    if (stuck_ && has_pinned_) run_backend(context_)->set_pinned(stuck_->id, false);
  } catch (const Error& error) {
    context_.log.warn("{} stays pinned: {}", stuck_.value_or(CheckpointInfo{}).id, error.what());
  }
  stuck_.reset();
  tries_ = 0;
  has_pinned_ = has_moved_ = false;
}

// This rolls back to the id and does not use undo_rollback(), because the trainers may have made rollbacks of
// their own meanwhile.
void StepBack::undo() {
  const std::string id = stuck_ && has_moved_ ? stuck_->id : "";
  try {
    if (!id.empty()) {
      run_backend(context_)->rollback(id, false);
      report(context_, "step-back", fmt::format("stepping back has not helped; the run is at {} again", id));
    }
  } catch (const Error& error) {
    context_.log.warn(
        "can't undo --step-back: {}; {} stays pinned, and `ckpt rollback` to it puts the run back there",
        error.what(), id);
    has_pinned_ = false;
  }
  keep();
}

}  // namespace ckpt::internal
