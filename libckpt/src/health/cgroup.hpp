#pragma once

#include <string_view>
#include <vector>

#include "fs/file_system.hpp"

namespace ckpt::internal {

struct CgroupFolders {
  bool is_v2 = false;
  std::vector<Path> folders;  // this process's own, then its ancestors up to the mount
};

// From the text of /proc/self/cgroup and /proc/self/mountinfo. Empty if no memory controller is mounted.
CgroupFolders find_memory_cgroup(std::string_view cgroups, std::string_view mounts);

}  // namespace ckpt::internal
