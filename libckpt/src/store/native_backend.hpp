#pragma once

#include <memory>

#include "store/backend.hpp"

namespace ckpt::internal {

// `located` comes from locate().
std::shared_ptr<Backend> native_backend(Context located);

}  // namespace ckpt::internal
