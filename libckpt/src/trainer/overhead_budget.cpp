#include "trainer/overhead_budget.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ckpt::internal {
namespace {

constexpr double weight_of_newest_step = 0.1;

}  // namespace

void OverheadBudget::restart(double now, double waited) {
  last_step_ = now;
  waited_ = waited;
  if (save_) save_->began = now;
}

void OverheadBudget::note_step(double now, double waited, bool is_writing, double write_seconds) {
  const double new_wait = waited - std::exchange(waited_, waited);
  const double step = std::max(now - std::exchange(last_step_, now) - new_wait, 0.0);
  // The first step of a run is left out too, because it includes the framework's warm-up.
  if (!save_) return;
  save_->waited += new_wait;
  if (save_->has_ended) {
    usual_step_ = std::lerp(usual_step_.value_or(step), step, weight_of_newest_step);
    save_->has_usual_step = true;
    return;
  }
  save_->step_seconds += step;
  ++save_->steps;
  save_->write_seconds = write_seconds;
  save_->has_ended = !is_writing;
}

void OverheadBudget::note_save(double now) { save_ = {.began = now}; }

// A write can't have cost the steps more time than it took. That upper bound is assumed until a step has run
// with no write under way, because saves with no gap between them would make their slow steps look usual.
double OverheadBudget::slowdown() const {
  const double usual = save_->has_usual_step ? usual_step_.value_or(0) : 0;
  return std::clamp(save_->step_seconds - usual * static_cast<double>(save_->steps), 0.0,
                    save_->write_seconds);
}

// The first save is due at once, because only a save shows what one costs.
double OverheadBudget::seconds_left(double now) const {
  if (share_ <= 0 || (save_ && !save_->has_ended)) return HUGE_VAL;
  return save_ ? save_->began - save_->waited + (save_->waited + slowdown()) / share_ - now : 0;
}

}  // namespace ckpt::internal
