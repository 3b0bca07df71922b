#pragma once

#include <string>

namespace ckpt::internal {

// Identifies one boot of one machine. A file lock can be trusted to show whether its holder is alive only if
// the holder ran on the same boot.
struct Host {
  std::string name;
  std::string boot;

  static const Host& current();
  bool operator==(const Host&) const = default;
};

}  // namespace ckpt::internal
