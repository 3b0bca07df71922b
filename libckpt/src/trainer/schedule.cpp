#include "trainer/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace ckpt::internal {
namespace {

// This tests for passing a multiple and not for reaching one, so that a count that jumps still gets its save.
bool passes_multiple(std::int64_t before, std::int64_t now, std::int64_t interval) {
  return interval > 0 && now / interval > before / interval;
}

}  // namespace

void Schedule::restart(const Progress& at, double seconds) {
  step_ = at.step;
  step_ended_ = seconds;
  note_save(seconds);
  note_epoch_saved(at);
}

void Schedule::note_save(double seconds) {
  saved_seconds_ = seconds;
  repeat_.clear();
  repeat_kind_ = Kind::minor;
}

std::string Schedule::due_for_epoch(const Progress& at) const {
  if (!passes_multiple(saved_epoch_, at.epoch, options_.every_epochs)) return {};
  return options_.every_epochs == 1 ? "every epoch" : fmt::format("every {} epochs", options_.every_epochs);
}

std::string Schedule::due_after_step(const Progress& at, double seconds, std::int64_t major_every) {
  const std::int64_t before = std::exchange(step_, at.step);
  step_seconds_ = seconds - std::exchange(step_ended_, seconds);
  if (major_every > 0 && at.step != before && at.step % major_every == 0)
    return fmt::format("major every {} steps", major_every);
  if (passes_multiple(before, at.step, options_.every)) return fmt::format("every {} steps", options_.every);
  return due_for_epoch(at);
}

std::string Schedule::due_by_clock(double seconds) const {
  if (budget_.seconds_left(seconds) <= 0)
    return fmt::format("within {:g}% overhead", 100 * options_.max_overhead);
  if (options_.every_seconds <= 0 || seconds - saved_seconds_ < options_.every_seconds) return {};
  return fmt::format("every {} seconds", options_.every_seconds);
}

double Schedule::steps_until_safe(const Progress& at, double seconds, double save_seconds) const {
  const double step_seconds = std::max(step_seconds_, 1e-6);
  double steps = std::numeric_limits<double>::infinity();
  if (options_.every > 0) steps = static_cast<double>(options_.every - at.step % options_.every);
  if (options_.every_seconds > 0)
    steps =
        std::min(steps, std::max((saved_seconds_ + options_.every_seconds - seconds) / step_seconds, 1.0));
  if (options_.max_overhead > 0)
    steps = std::min(steps, std::max(budget_.seconds_left(seconds) / step_seconds, 1.0));
  return steps + save_seconds / step_seconds;
}

}  // namespace ckpt::internal
