#include "base/cgroup.hpp"

#include <algorithm>
#include <cstddef>
#include <optional>

namespace ckpt::internal {
namespace {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos;
       text.remove_prefix(std::min(end, text.size() - 1) + 1)) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
    if (text.empty()) break;
  }
  return parts;
}

bool lists(std::string_view names, std::string_view controller) {
  return std::ranges::count(split(names, ','), controller) > 0;
}

// Lines are "4:memory:/job" in version 1 and "0::/job" in version 2.
std::optional<Path> own_path(std::string_view cgroups, std::string_view controller, bool is_v2) {
  for (const std::string_view line : split(cgroups, '\n')) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() < 3 || !(is_v2 ? fields[1].empty() : lists(fields[1], controller))) continue;
    return Path(line.substr(fields[0].size() + fields[1].size() + 2));
  }
  return std::nullopt;
}

std::vector<Path> folders_of(const Path& own, const Path& mount_root, const Path& mount_point) {
  std::vector<Path> folders{mount_point};
  // A container may see only its own cgroup, at the mount point, whatever path /proc/self/cgroup gives.
  const Path below = own.lexically_relative(mount_root);
  if (below.empty() || *below.begin() == "..") return folders;
  for (const Path& part : below) {
    if (part != ".") folders.insert(folders.begin(), folders.front() / part);
  }
  return folders;
}

}  // namespace

CgroupFolders find_cgroup(std::string_view controller, std::string_view cgroups, std::string_view mounts) {
  // Version 1 is tried first: if both versions are mounted and it lists the controller, version 2
  // can't have it.
  for (const bool is_v2 : {false, true}) {
    const auto own = own_path(cgroups, controller, is_v2);
    if (!own) continue;
    for (const std::string_view line : split(mounts, '\n')) {
      // The fields are: id parent device root mount-point ... - type source options
      const std::vector<std::string_view> fields = split(line, ' ');
      const auto dash = std::ranges::find(fields, "-");
      if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
      if (is_v2 ? dash[1] == "cgroup2" : dash[1] == "cgroup" && lists(dash[3], controller)) {
        return {is_v2, folders_of(*own, fields[3], fields[4])};
      }
    }
  }
  return {};
}

}  // namespace ckpt::internal
