#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/context.hpp"
#include "ckpt/store.hpp"
#include "events/events.hpp"
#include "supervise/alerts.hpp"

// Learns from the store how a trainer is doing and how it ended. The exit code is not enough, because
// torchrun turns the code of every failure into 1.
namespace ckpt::internal {

// Follows the events that are logged after its construction.
class TrainerStatus {
 public:
  // `has_rewound` covers all these events. The other flags describe only the last trainer that logged one.
  struct Flags {
    bool preempted = false;
    bool out_of_memory = false;
    bool wants_restart = false;             // It has ended so that its next start can rewind the run.
    std::optional<Alert> rewind_failure{};  // It has diverged, and this says why no rewind can help.
    bool has_rewound = false;
  };

  explicit TrainerStatus(const Context& context) : events_(context, 0), since_(context.now()) {}

  // Reads the new events, and returns those for --on-event.
  std::vector<Alert> refresh();
  const Flags& flags() const { return flags_; }

 private:
  EventReader events_;
  Timestamp since_;
  Flags flags_;
};

std::optional<CheckpointInfo> last_good_checkpoint(const Context& context);

}  // namespace ckpt::internal
