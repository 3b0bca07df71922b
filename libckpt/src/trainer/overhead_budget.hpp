#pragma once

#include <cstdint>
#include <optional>

namespace ckpt::internal {

// Measures what the last save has cost training, and says when enough training has followed to pay for it.
// It reads no clock. All times are in seconds.
//
// The cost is the time that training waited for the save, and the time by which the steps were slower than
// usual while it was being written.
class OverheadBudget {
 public:
  // `share` is the most that saving may cost, as a fraction of the time. With 0, no save is ever due.
  explicit OverheadBudget(double share) : share_(share) {}

  // Training starts or goes on after a resume. The time before that is not counted.
  void restart(double now, double waited);

  // Called at the end of each step. `waited` is the total time that training has waited for saves, and
  // `write_seconds` is how long the last finished write took.
  void note_step(double now, double waited, bool is_writing, double write_seconds);
  void note_save(double now);

  // Returns how long it is until the next save is due, which is infinity while one is being written.
  double seconds_left(double now) const;

 private:
  struct Save {
    double began = 0;  // When training went on after the snapshot.
    double waited = 0;
    double step_seconds = 0;  // These two are of the steps that its write has overlapped.
    std::int64_t steps = 0;
    double write_seconds = 0;
    bool has_ended = false;
    bool has_usual_step = false;
  };

  double slowdown() const;

  double share_;
  double last_step_ = 0;
  double waited_ = 0;
  std::optional<double> usual_step_;  // A running mean over the steps that no write has overlapped.
  std::optional<Save> save_;
};

}  // namespace ckpt::internal
