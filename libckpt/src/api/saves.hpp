#pragma once

#include <filesystem>

#include "save/save_once.hpp"

// Saves without a Manager, for `ckpt.save` and the Distributed Checkpoint writer.
namespace ckpt::internal {

inline Context context_for(const std::filesystem::path& directory, const Logger& log = {}) {
  return {directory_to_write(directory, Log(log)), Log(log)};
}

}  // namespace ckpt::internal
