#include "trainer/rewinds.hpp"

#include <utility>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* how_to_follow =
    "in C++, go on from Advice::at and restart the loader; in Python, go on with the same `at`, which "
    "after_step has changed in place";

std::int64_t samples_per_batch(const Progress& at, const std::optional<Progress>& before) {
  if (!before || before->epoch != at.epoch || before->batch_index >= at.batch_index) return 0;
  return (at.epoch_samples - before->epoch_samples) / (at.batch_index - before->batch_index);
}

}  // namespace

void Rewinds::restart(Windows windows) {
  windows_ = std::move(windows);
  skipped_.reset();
  rewind_.reset();
}

std::optional<Progress> Rewinds::skip(const Progress& at, const std::optional<Progress>& before) {
  skipped_from_.reset();
  std::optional<Progress> next;
  for (const Window& window : windows_) {
    if (!is_inside(next.value_or(at), window)) continue;
    next = past_window(next.value_or(at), window, samples_per_batch(at, before));
    skipped_from_ = at;
    skipped_ = window;
    // Without this, a loop that draws its batches at random would draw the same ones again.
    if (tracked_.runtime())
      tracked_.runtime()->reseed(static_cast<std::uint64_t>(window.tries), tracked_.devices());
    if (!team_.is_leader()) continue;
    Json event = new_event(skipped_event, context_.now());
    event["step"] = at.step;
    event["detail"] = describe_data(window);
    put_windows(event, {window});
    append_events(context_, std::vector<Json>(1, event));
  }
  return next;
}

std::int64_t Rewinds::skipped_steps() const {
  std::int64_t steps = 0;
  for (const Window& window : windows_) steps += window.steps;
  return steps;
}

void Rewinds::check_is_followed(const Progress& at) {
  if (rewind_ && at.step >= rewind_->from_step) {
    fail(ErrorCode::invalid_state,
         "the run has been rewound from step {} to step {}, and this call is at step {}; {}",
         rewind_->from_step, rewind_->to_step, at.step, how_to_follow);
  }
  if (skipped_ && is_inside(at, *skipped_)) {
    fail(ErrorCode::invalid_state, "the run leaves out {}, and this call is at batch {} of epoch {}; {}",
         describe_data(*skipped_), at.batch_index, at.epoch, how_to_follow);
  }
  if (rewind_ && at.step > rewind_->to_step) rewind_.reset();
  if (skipped_from_ && at.step > skipped_from_->step) skipped_.reset();
}

}  // namespace ckpt::internal
