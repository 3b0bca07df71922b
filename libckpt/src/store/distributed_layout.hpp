#pragma once

#include "ckpt/value.hpp"

namespace ckpt::internal {

// Distributed Checkpoint turns all keys into text and leaves out empty dicts, and its users name an
// optimizer's state by parameter. This returns such a state as a single process would have given it to
// torch.save.
Map as_plain_checkpoint(const Map& state);

}  // namespace ckpt::internal
