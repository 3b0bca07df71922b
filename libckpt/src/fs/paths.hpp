#pragma once

#include <optional>
#include <string>

#include "fs/file_system.hpp"

// Helpers for paths that come from users.
namespace ckpt::internal {

// Returns whether the path starts like "s3://bucket", or like "s3:/bucket", which is what pathlib makes of
// that.
bool is_url(const Path& path);

// Returns the URL with both slashes after its scheme, and with "***" for a password in it.
std::string url_text(const Path& url);

// Returns whether the path starts with "~", or with "~" and the name of a user.
bool is_under_home(const Path& path);

// Replaces a leading "~" with the home directory. Throws ErrorCode::invalid_argument for a URL, even one that
// has been joined to a local path, unless the folder that its scheme would become is there already.
Path expanded(const Path& path);

// Expands the path and makes it absolute, so that a later chdir changes nothing, and drops a trailing slash.
Path normalized(const Path& path);

// Returns nothing if the path is missing, is a dangling link, or can't be examined.
std::optional<FileStatus> try_status(FileSystem& fs, const Path& path);

// Returns whether both paths lead to the same file or directory.
bool is_same_file(FileSystem& fs, const Path& first, const Path& second);

}  // namespace ckpt::internal
