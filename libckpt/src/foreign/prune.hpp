#pragma once

#include "foreign/items.hpp"

namespace ckpt::internal {

PruneReport prune_foreign(const ForeignRun& run, const PruneOptions& options);

}  // namespace ckpt::internal
