#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "base/context.hpp"
#include "ckpt/store.hpp"

// Judges from outside whether a run's trainer is at work, and how it has ended. It takes no lock and writes
// nothing, so it works for any user who may read the run, and never gets in a trainer's way.
namespace ckpt::internal {

struct Liveness {
  RunState state = RunState::stopped;  // It is never `diverged`.
  std::string detail{};
  // These two are from the last step of a trainer that is still there.
  std::optional<std::int64_t> step{};
  std::optional<double> loss{};
  bool has_trainer = true;    // False if none has ever opened the run.
  bool will_restart = false;  // `ckpt run` is about to start it again.

  bool is_alive() const { return state == RunState::running || state == RunState::stalled; }
};

inline constexpr std::chrono::seconds default_stall_timeout = std::chrono::minutes(30);

void check_stall_timeout(std::chrono::seconds timeout);

// A mirror has no heartbeat, so its caller says in `heard` when the mirror last changed.
Liveness judge_liveness(const Context& context, std::chrono::seconds stall_timeout,
                        std::optional<Timestamp> heard = {});

}  // namespace ckpt::internal
