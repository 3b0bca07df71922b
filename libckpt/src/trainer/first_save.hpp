#pragma once

#include <cstdint>

#include "save/saver.hpp"
#include "state/tracked.hpp"
#include "trainer/guard.hpp"

namespace ckpt::internal {

// Gets the staging memory ready before the first save needs it. The state is measured at the resume, and
// again after the first step, because that creates most optimizers' state. A fault here only makes that save
// slower.
class FirstSave {
 public:
  FirstSave(const Options& options, const Team& team, const Tracked& tracked, Guard& guard, Saver& saver)
      : options_(options), team_(team), tracked_(tracked), guard_(guard), saver_(saver) {}

  // `steps_left` is the number of steps until the next scheduled save.
  void note_resume(double steps_left) { prepare(Moment::resume, steps_left); }
  void note_step(double steps_left);

 private:
  enum class Moment : std::uint8_t { resume, first_step, later_step };

  void prepare(Moment moment, double steps_left);

  const Options& options_;
  const Team& team_;
  const Tracked& tracked_;
  Guard& guard_;
  Saver& saver_;
  bool has_stepped_ = false;
};

}  // namespace ckpt::internal
