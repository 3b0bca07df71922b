#pragma once

#include "ckpt/manager.hpp"
#include "pipeline/snapshot.hpp"

namespace ckpt::internal {

// Known before anything is tracked, so that only rank 0 takes the store: from Options::ranks, or else from
// the RANK and WORLD_SIZE that torchrun sets.
Seat seat_for(const Options& options);

}  // namespace ckpt::internal
