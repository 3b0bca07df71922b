#pragma once

#include <filesystem>

#include "supervise/supervisor.hpp"

namespace ckpt::internal {

// Does the work of `ckpt run`, and returns its exit code.
inline int supervise(const std::filesystem::path& directory, const Logger& log,
                     const SupervisorOptions& settings) {
  return supervise(Context{directory_to_write(directory, Log(log)), Log(log)}, settings);
}

}  // namespace ckpt::internal
