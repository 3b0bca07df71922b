#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "fs/file_system.hpp"

namespace ckpt::internal {

enum class Runs : std::uint8_t {
  with_policy,  // Only the runs that have a ckpt.toml.
  all,          // Also our runs without one, and other tools' folders with steps or epochs in their names.
};

using OnError = std::function<void(const Path&, const Error&)>;

// Returns the sorted runs at or under `root`. The search follows no symlink below `root`. It reports a
// directory that can't be read to `on_error`, and goes on.
std::vector<Path> find_runs(const Path& root, Runs wanted, const OnError& on_error);

}  // namespace ckpt::internal
