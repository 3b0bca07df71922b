#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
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

// Returns how many processes the launcher has started on this host, or 1 if it does not say.
std::uint64_t local_world_size();

// Returns how many cores this process may run on.
std::size_t allowed_cores();

// Returns this process's equal share, with the launcher's others on this host, of the host's cores or of its
// cgroup's quota. `root` holds /proc and /sys.
std::size_t share_of_cores(std::size_t host_cores, const std::filesystem::path& root = "/");

}  // namespace ckpt::internal
