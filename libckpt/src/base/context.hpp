#pragma once

#include <functional>
#include <string>

#include "base/clock.hpp"
#include "base/host.hpp"
#include "base/log.hpp"
#include "base/user_path.hpp"
#include "ckpt/metadata.hpp"
#include "fs/files.hpp"
#include "fs/paths.hpp"

namespace ckpt::internal {

// A run's directory, and everything that code working on it takes from the outside world. Tests replace the
// file system, the clock or the host here.
struct Context {
  Path directory;
  Log log{};
  FileSystem* fs = &real_file_system();
  std::function<Timestamp()> now = system_time;
  Host host = Host::current();
  std::string only{};  // Set if the user's path named one checkpoint and not the whole run.
};

}  // namespace ckpt::internal
