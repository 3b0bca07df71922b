#pragma once

#include "ckpt/manager.hpp"
#include "ckpt/store.hpp"

namespace ckpt::internal {

// Adds one checkpoint to the live line of a store, with no Manager and no resume. Durable on return.
CheckpointInfo save_once(const std::filesystem::path& directory, const Options& options, const Map& state,
                         Metadata metadata);

}  // namespace ckpt::internal
