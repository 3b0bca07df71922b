#pragma once

#include <string>

#include "base/context.hpp"

namespace ckpt::internal {

// Asks the running trainer for a checkpoint, and returns its id once it is durable. Throws
// ErrorCode::not_found if no trainer is running, or if it ends first.
std::string order_save(const Context& context, bool major, bool stop);

// Waits a while for a trainer that has been told to stop, and returns whether it has released the store.
bool wait_for_trainer_to_end(const Context& context);

}  // namespace ckpt::internal
