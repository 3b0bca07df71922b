#pragma once

#include "store/backend.hpp"

namespace ckpt::internal {

// Does the work of Store::fork(). `target` has the new run's directory.
CheckpointInfo fork_run(const Backend& source, std::string_view ref, const Context& target);

}  // namespace ckpt::internal
