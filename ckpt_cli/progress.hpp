#pragma once

#include <chrono>
#include <string>

#include "api/health.hpp"
#include "ckpt/convert.hpp"

namespace ckpt::cli {

// Draws a progress bar on stderr, if that is a terminal. It also turns Ctrl-C and SIGTERM into an exception,
// so that unfinished output is removed.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label, std::string if_interrupted = "nothing was changed");
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { erase(); }

  ProgressReport report();
  Logger logger();
  void erase();

 private:
  std::string label_;
  std::string if_interrupted_;
  internal::SignalWatch signals_;
  std::chrono::steady_clock::time_point next_drawing_{};
  bool is_drawn_ = false;
};

}  // namespace ckpt::cli
