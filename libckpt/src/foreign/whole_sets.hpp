#pragma once

#include <span>

#include "foreign/succession.hpp"

namespace ckpt::internal {

// A trainer may be unable to resume from the newest checkpoint of a series, because another rank or a copy
// has not yet written the rest of it. This marks what the trainer would need instead, and the other parts of
// each checkpoint that is kept by name. `runs` holds each run of each series.
void keep_whole_sets(std::span<const Series> runs);

}  // namespace ckpt::internal
