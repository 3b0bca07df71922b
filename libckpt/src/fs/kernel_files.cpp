#include "fs/kernel_files.hpp"

#include <array>
#include <cstddef>
#include <span>
#include <tuple>

#include "ckpt/error.hpp"
#include "fs/descriptor.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {

std::string read_kernel_file(const Path& path) {
  try {
    const auto file = real_file_system().open(path);
    std::string text;
    std::array<char, 4096> block{};
    while (const std::size_t size = read_all(*file, text.size(), std::as_writable_bytes(std::span(block))))
      text.append(block.data(), size);
    return text;
  } catch (const Error&) {
    return {};
  }
}

void write_kernel_file(const Path& path, std::string_view value) {
  try {
    std::ignore = ::write(Descriptor(path, O_WRONLY, "open").number(), value.data(), value.size());
  } catch (const Error&) {
    // Ignored: not every kernel has every setting.
  }
}

}  // namespace ckpt::internal
