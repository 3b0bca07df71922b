#pragma once

#include <functional>

#include "store/catalog.hpp"

namespace ckpt::internal {

// Prunes by the stored policy and the overrides in `options`, and reports on every folder. Any process may
// call it.
PruneReport prune(Catalog& catalog, const PruneOptions& options);

// Reads state.json again and checks it, in the trainer's own way. It is called under the store lock.
using ReloadState = std::function<void()>;

// Prunes for the trainer, which has just written the newest checkpoint and so does not read it back. The I/O
// does not grow with the size of the store. The report has no `decisions`.
PruneReport prune_as_writer(Catalog& catalog, const ReloadState& reload_state);

// Prunes ahead of a save, as if `bytes` of the max_bytes budget were already taken by it. The newest good
// checkpoint stays, as in any prune. Returns the bytes that were freed, or would be.
std::uint64_t make_room(Catalog& catalog, const ReloadState& reload_state, std::uint64_t bytes, bool dry_run);

}  // namespace ckpt::internal
