#pragma once

#include <functional>
#include <vector>

#include "fs/file_system.hpp"

namespace ckpt::internal {

// The directories at or under `root` that have a ckpt.toml, in order. Follows no symlink below `root`, and
// goes on past a directory that can't be read.
std::vector<Path> find_runs(const Path& root, const std::function<void(const Path&, const Error&)>& on_error);

}  // namespace ckpt::internal
