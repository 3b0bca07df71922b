#pragma once

#include "ckpt/store.hpp"
#include "store/context.hpp"

// What a store tells of a trainer whose exit code does not: torchrun turns every code into 1.
namespace ckpt::internal {

struct TrainerNews {
  bool preempted = false;
  bool out_of_memory = false;
};

std::uint64_t end_of_events(const Context& context);

// Of the last trainer that wrote after `offset`.
TrainerNews news_since(const Context& context, std::uint64_t offset);

std::optional<CheckpointInfo> last_good_checkpoint(const Context& context);

}  // namespace ckpt::internal
