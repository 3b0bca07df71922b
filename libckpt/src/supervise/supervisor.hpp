#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/context.hpp"

namespace ckpt::internal {

// The command and the options of `ckpt run`.
struct SupervisorOptions {
  std::vector<std::string> command{};
  std::optional<std::int64_t> max_restarts{};
  double backoff_seconds = 1;
  double reclaim_timeout_seconds = 60;
  std::uint64_t reclaim_tolerance = std::uint64_t{512} << 20;
  std::string on_event{};
  double stall_timeout_seconds = 0;  // With 0, a trainer is never taken to have hung.
  bool step_back = false;
};

// Runs and restarts the command until it succeeds, is preempted, stops making progress or reaches
// `max_restarts`. Returns the exit code for `ckpt run`.
int supervise(const Context& context, const SupervisorOptions& settings);

}  // namespace ckpt::internal
