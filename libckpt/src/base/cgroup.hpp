#pragma once

#include <string_view>
#include <vector>

#include "fs/file_system.hpp"

namespace ckpt::internal {

struct CgroupFolders {
  bool is_v2 = false;
  std::vector<Path> folders;  // This process's own cgroup, then its ancestors up to the mount point.
};

// Finds this process's cgroup for a controller, given the text of /proc/self/cgroup and /proc/self/mountinfo.
// The result has no folders if that controller is not mounted.
CgroupFolders find_cgroup(std::string_view controller, std::string_view cgroups, std::string_view mounts);

}  // namespace ckpt::internal
