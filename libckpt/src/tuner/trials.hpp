#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "health/memory_watch.hpp"
#include "ranks/team.hpp"
#include "state/tracked.hpp"

namespace ckpt::internal {

// What all ranks together measured at one batch size.
struct Trial {
  double samples_per_second = 0;  // The rate of one rank, at the pace of the slowest.
  double pressure = 0;            // The highest memory pressure of any rank.
  std::string out_of_memory{};    // The error of the first rank that ran out of memory, if any did.
};

// Measures a batch size by running real training steps. The ranks exchange their results after each step, so
// that no rank starts a step that another will not take.
struct Trials {
  const std::function<void(std::int64_t)>& step;
  const TuneOptions& options;
  Tracked& tracked;
  MemoryWatch& memory;
  const std::function<double()>& seconds;
  Team& team;

  // Throws ErrorCode::out_of_memory if a rank ran out of memory while others were in a collective, because
  // those ranks can't leave it.
  Trial run(std::int64_t size) const;
};

}  // namespace ckpt::internal
