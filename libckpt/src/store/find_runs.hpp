#pragma once

#include <functional>
#include <vector>

#include "fs/file_system.hpp"

namespace ckpt::internal {

// Returns the sorted directories at or under `root` that have a ckpt.toml. The search follows no symlink
// below `root`. It reports a directory that can't be read to `on_error`, and goes on.
std::vector<Path> find_runs(const Path& root, const std::function<void(const Path&, const Error&)>& on_error);

}  // namespace ckpt::internal
