#include "fs/paths.hpp"

#include "formats/fail.hpp"

namespace ckpt::internal {

Path normalized(const Path& path) {
  if (path.empty()) fail(ErrorCode::invalid_argument, "the path is empty");
  // A ".." is kept, because after a symbolic link only the kernel knows where it leads.
  Path result;
  for (const Path& part : std::filesystem::absolute(path)) {
    if (!part.empty() && part != ".") result /= part;
  }
  return result;
}

std::optional<FileStatus> try_status(FileSystem& fs, const Path& path) {
  try {
    const auto status = fs.status(path);
    const bool dangles = status && status->is_symlink && status->inode == 0;
    return dangles ? std::nullopt : status;
  } catch (const SystemError&) {
    return std::nullopt;
  }
}

bool is_same_file(FileSystem& fs, const Path& first, const Path& second) {
  const auto one = try_status(fs, first);
  const auto other = one ? try_status(fs, second) : std::nullopt;
  return other && one->inode == other->inode && one->device == other->device;
}

}  // namespace ckpt::internal
