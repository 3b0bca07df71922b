#pragma once

#include <optional>

#include "fs/file_system.hpp"

// Helpers for paths that come from users.
namespace ckpt::internal {

// Makes the path absolute, so that a later chdir changes nothing, and drops a trailing slash.
Path normalized(const Path& path);

// Returns nothing if the path is missing, is a dangling link, or can't be examined.
std::optional<FileStatus> try_status(FileSystem& fs, const Path& path);

// Returns whether both paths lead to the same file or directory.
bool is_same_file(FileSystem& fs, const Path& first, const Path& second);

}  // namespace ckpt::internal
