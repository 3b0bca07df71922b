#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "fs/file_system.hpp"

namespace ckpt::internal {

enum class Runs : std::uint8_t {
  with_policy,  // They have a ckpt.toml.
  all,          // Also ours without one, and other tools' folders whose names say that they count progress.
};

using OnError = std::function<void(const Path&, const Error&)>;

// Returns the sorted runs at or under `root`. The search follows no symlink below `root`. It reports a
// directory that can't be read to `on_error`, and goes on.
std::vector<Path> find_runs(const Path& root, Runs wanted, const OnError& on_error);

}  // namespace ckpt::internal
