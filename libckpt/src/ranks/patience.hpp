#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace ckpt::internal {

// Paces a loop that polls: quickly at first, and the slower the more ranks ask the same server.
class Patience {
 public:
  Patience(double seconds, int ranks)
      : deadline_(std::chrono::steady_clock::now() + Seconds(seconds)),
        longest_pause_(std::max(0.01, 0.0002 * ranks)) {}

  // Sleeps a little. False once the time is up.
  bool pause() {
    if (std::chrono::steady_clock::now() >= deadline_) return false;
    std::this_thread::sleep_for(Seconds(pause_));
    pause_ = std::min(1.5 * pause_, longest_pause_);
    return true;
  }

  bool has_waited_long() const { return pause_ >= longest_pause_; }

 private:
  using Seconds = std::chrono::duration<double>;

  std::chrono::time_point<std::chrono::steady_clock, Seconds> deadline_;
  double longest_pause_;
  double pause_ = 0.0002;
};

}  // namespace ckpt::internal
