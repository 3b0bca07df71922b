#pragma once

#include <algorithm>

#include "base/clock.hpp"

namespace ckpt::internal {

// Paces a polling loop until a deadline. The pauses start short and grow. Their upper limit rises with the
// number of ranks, because all of them poll the same server.
class Backoff {
 public:
  Backoff(double seconds, int ranks)
      : deadline_(steady_seconds() + seconds), longest_pause_(std::max(0.01, 0.0002 * ranks)) {}

  // Sleeps for the next pause. Returns false, without sleeping, once the deadline has passed.
  bool pause() {
    if (has_expired()) return false;
    sleep_seconds(pause_);
    pause_ = std::min(1.5 * pause_, longest_pause_);
    return true;
  }

  bool has_expired() const { return steady_seconds() >= deadline_; }
  bool has_waited_long() const { return pause_ >= longest_pause_; }

 private:
  double deadline_;
  double longest_pause_;
  double pause_ = 0.0002;
};

}  // namespace ckpt::internal
