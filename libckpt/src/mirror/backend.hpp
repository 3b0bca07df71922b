#pragma once

#include <memory>

#include "store/backend.hpp"

namespace ckpt::internal {

// Whether the path is a URL, or a directory that serves as a mirror.
bool is_mirror(const Context& context);

// Does for a mirror what locate() does for a run. A URL may end in the folder of one checkpoint.
Context locate_mirror(Context context);

// Returns the backend for a Store that is opened on a mirror.
std::shared_ptr<Backend> mirror_backend(Context context);

// Returns the backend for a Store that is opened on a run's own directory. It contacts the run's mirror only
// for checkpoints that are nowhere else, and never to list or to prune.
std::shared_ptr<Backend> run_backend(Context located);

}  // namespace ckpt::internal
