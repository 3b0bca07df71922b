#pragma once

#include "health/memory_watch.hpp"
#include "ranks/team.hpp"
#include "state/tracked.hpp"

namespace ckpt::internal {

// What all ranks found at one size.
struct Trial {
  double samples_per_second = 0;  // of one rank, at the pace of the slowest
  double pressure = 0;            // the highest
  std::string out_of_memory{};    // the first rank's error, if any had one
};

// Runs real steps. The ranks compare notes after each, so none starts a step that another will not take.
struct Trials {
  const std::function<void(std::int64_t)>& step;
  const TuneOptions& options;
  Tracked& tracked;
  MemoryWatch& memory;
  const std::function<double()>& seconds;
  Team& team;

  // Throws ErrorCode::out_of_memory if a rank ran out within a collective, which no rank can leave.
  Trial run(std::int64_t size) const;
};

}  // namespace ckpt::internal
