#pragma once

#include <functional>

#include "base/context.hpp"

namespace ckpt::internal {

// For up to a minute, NFS may show an old size for another host's file, or report it as missing.
inline constexpr double longest_cache_seconds = 70;

// Polls until `is_visible` holds or the time is up, and returns its last answer.
bool wait_until_visible(const std::function<bool()>& is_visible, double seconds = longest_cache_seconds);

// Opens the file if its status shows another size, because opening makes NFS ask the server.
bool has_size(FileSystem& fs, const Path& path, std::uint64_t size);

}  // namespace ckpt::internal
