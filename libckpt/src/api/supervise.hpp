#pragma once

#include <filesystem>

#include "base/names.hpp"
#include "ckpt/store.hpp"
#include "supervise/keeper.hpp"
#include "supervise/supervisor.hpp"

namespace ckpt::internal {

// Does the work of `ckpt run`, and returns its exit code.
inline int supervise(const std::filesystem::path& directory, const Logger& log,
                     const SupervisorOptions& settings) {
  return supervise(Context{directory_to_write(directory, Log(log)), Log(log)}, settings);
}

// Does the work of `ckpt save`. It calls `on_saved` as soon as the checkpoint is durable. With `stop` it then
// waits a while for the trainer to end.
void save_now(const Store& store, bool major, bool stop, const Logger& log,
              const std::function<void(const std::string& id)>& on_saved);

}  // namespace ckpt::internal
