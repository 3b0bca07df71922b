#pragma once

#include <string>
#include <string_view>

#include "fs/file_system.hpp"

// Reads and writes files under /proc and /sys. Those files report no size, and may vanish at any time.
namespace ckpt::internal {

// Returns the whole text, or an empty string if the file can't be read.
std::string read_kernel_file(const Path& path);

// Does nothing if the kernel lacks the file or refuses the value.
void write_kernel_file(const Path& path, std::string_view value);

}  // namespace ckpt::internal
