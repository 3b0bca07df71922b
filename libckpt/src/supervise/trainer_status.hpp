#pragma once

#include <optional>

#include "base/context.hpp"
#include "ckpt/store.hpp"
#include "events/events.hpp"

// Learns from the store how a trainer ended. The exit code is not enough, because torchrun turns the code of
// every failure into 1.
namespace ckpt::internal {

// Follows the events that are logged after its construction. After refresh(), the flags describe the last
// trainer that logged any.
class TrainerStatus {
 public:
  explicit TrainerStatus(const Context& context) : events_(context, 0) {}
  void refresh();

  bool preempted = false;
  bool out_of_memory = false;

 private:
  EventReader events_;
};

std::optional<CheckpointInfo> last_good_checkpoint(const Context& context);

}  // namespace ckpt::internal
