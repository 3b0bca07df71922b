#pragma once

#include "store/catalog.hpp"

namespace ckpt::internal {

// Removes the unfinished folders and the temporary files that earlier writers have left. The caller holds the
// store lock and the writer lock.
void clear_leftovers(Catalog& catalog);

}  // namespace ckpt::internal
