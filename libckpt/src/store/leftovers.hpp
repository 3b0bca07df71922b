#pragma once

#include "store/catalog.hpp"

namespace ckpt::internal {

// Removes the unfinished folders and the temporary files that earlier writers have left. The caller holds the
// store lock and the writer lock.
void clear_leftovers(Catalog& catalog);

// A copy of a mirror stops being one when a writer opens it as a run. A copy of a run forgets the original's
// mirror, unless the writer `has_mirror`. The caller holds the same locks.
void clear_traces_of_mirror(Catalog& catalog, bool has_mirror);

}  // namespace ckpt::internal
