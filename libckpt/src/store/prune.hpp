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

// Prunes ahead of a save, as if `bytes` of the max_bytes budget were already taken by it. The newest good
// checkpoint stays, as in any prune. Returns the bytes that were freed, or would be.
std::uint64_t make_room(Catalog& catalog, std::uint64_t bytes, bool dry_run);

}  // namespace ckpt::internal
