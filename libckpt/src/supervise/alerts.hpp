#pragma once

#include <deque>
#include <optional>
#include <string>

#include "base/context.hpp"
#include "base/processes.hpp"

namespace ckpt::internal {

struct Alert {
  std::string event;
  std::string detail;
  // The last good checkpoint, if that is not the one that a resume would take, as after a spike.
  std::optional<std::string> checkpoint{};
};

// Runs the user's --on-event line for each alert, one at a time and in order. The supervisor goes on
// meanwhile, so a slow line delays neither a signal nor the watch for a hang.
class Alerts {
 public:
  Alerts(const Context& context, Processes& processes, std::string line)
      : context_(context), processes_(processes), line_(std::move(line)) {}

  void raise(const Alert& alert, std::int64_t attempt);

  // Starts the next line if the last has ended, and kills one that has run too long.
  void poll();
  // Returns once the line has been run for every waiting alert.
  void finish();

 private:
  struct Running {
    pid_t pid;
    double deadline;
  };

  const Context& context_;
  Processes& processes_;
  std::string line_;
  std::deque<Variables> waiting_;
  std::optional<Running> running_;
};

}  // namespace ckpt::internal
