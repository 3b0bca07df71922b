#pragma once

#include "ckpt/store.hpp"
#include "events/events.hpp"

// What a store tells of a trainer whose exit code does not: torchrun turns every code into 1.
namespace ckpt::internal {

// Of the last trainer that has written since this was made.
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
