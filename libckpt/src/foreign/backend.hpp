#pragma once

#include <memory>
#include <string>

#include "store/backend.hpp"

namespace ckpt::internal {

// Returns null if the path is ours, or holds nothing that another tool is known to write.
std::shared_ptr<Backend> foreign_backend(Context context, const std::string& pattern);

}  // namespace ckpt::internal
