#pragma once

#include <string>

namespace ckpt::internal {

// Identifies one boot of one machine. A file lock proves something only to processes on the same running
// kernel.
struct Host {
  std::string name;
  std::string boot;

  static const Host& current();
  bool operator==(const Host&) const = default;
};

}  // namespace ckpt::internal
