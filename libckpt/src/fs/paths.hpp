#pragma once

#include <optional>

#include "fs/file_system.hpp"

// Paths as users type them.
namespace ckpt::internal {

// Makes the path absolute, so that a later chdir changes nothing, and drops a trailing slash.
Path normalized(const Path& path);

// Returns nothing if the path is missing, is a dangling link, or can't be examined.
std::optional<FileStatus> try_status(FileSystem& fs, const Path& path);

// Whether both paths lead to one file or directory.
bool is_same_file(FileSystem& fs, const Path& first, const Path& second);

}  // namespace ckpt::internal
