#pragma once

#include "store/catalog.hpp"

namespace ckpt::internal {

// Prunes by the stored policy and the overrides in `options`, and reports on every folder. Any process may
// call it.
PruneReport prune(Catalog& catalog, const PruneOptions& options);

struct WriterPrune {
  Retention policy;
  PruneReport report;  // Its `decisions` are empty.
};

// Prunes for the trainer, which has just written the newest checkpoint and so does not read it back. The I/O
// does not grow with the size of the store.
WriterPrune prune_as_writer(Catalog& catalog);

}  // namespace ckpt::internal
