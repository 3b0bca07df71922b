#pragma once

#include "store/catalog.hpp"

namespace ckpt::internal {

// For anyone: reads the policy, and reports on every folder.
PruneReport prune(Catalog& catalog, const PruneOptions& options);

struct WriterPrune {
  Retention policy;
  PruneReport report;  // without decisions
};

// For the trainer, whose newest checkpoint is fresh from its hands. Its I/O does not grow with the store.
WriterPrune prune_as_writer(Catalog& catalog);

}  // namespace ckpt::internal
