#pragma once

#include "base/context.hpp"
#include "ckpt/manager.hpp"
#include "pipeline/partition.hpp"

namespace ckpt::internal {

// Returns this process's rank and the world size, from Options::ranks, or else from the RANK and WORLD_SIZE
// that torchrun sets, or else from srun. They are needed before anything is tracked, because only rank 0 may
// open the store.
Partition partition_for(const Context& context, const Options& options);

}  // namespace ckpt::internal
