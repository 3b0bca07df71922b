#pragma once

#include <cstdint>
#include <map>

#include "health/spike_rule.hpp"
#include "save/publisher.hpp"

namespace ckpt::internal {

// Passes the losses through the spike rule, and has retention hold the last good checkpoint before each
// spike. Only the leader uses it.
//
// Invariant: a spike is on record before the prune that follows the next commit.
class SpikeWatch {
 public:
  SpikeWatch(const Context& context, std::int64_t log_every, Publisher& publisher)
      : context_(context), log_every_(log_every), publisher_(publisher) {}

  // The trainer goes on from `step`. The rule learns the losses up to there from the event log.
  void restart(std::int64_t step);

  // Never waits for a save's data to be written.
  void observe(std::int64_t step, double loss);

 private:
  void report(const SpikeNews& news);
  std::map<std::int64_t, double> recent_losses(std::int64_t last_step) const;

  const Context& context_;
  std::int64_t log_every_;
  Publisher& publisher_;
  SpikeRule rule_;
};

}  // namespace ckpt::internal
