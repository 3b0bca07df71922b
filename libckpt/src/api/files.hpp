#pragma once

#include <filesystem>
#include <string_view>

#include "api/find_runs.hpp"
#include "base/user_path.hpp"

// The file operations that the command needs outside a Store. They use the real file system.
namespace ckpt::internal {

// These three expand a user's path as a Store does. They return false for a path that can't be examined.
bool path_exists(const Path& path);
bool is_file(const Path& path);
bool is_same_file(const Path& first, const Path& second);

// Throws ErrorCode::not_found, or the error that kept the path from being examined.
void require_exists(const Path& path);

// Replaces the file as a whole, and creates missing parent directories.
void write_output_file(const Path& path, std::string_view content);

}  // namespace ckpt::internal
