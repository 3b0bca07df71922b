#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>

namespace ckpt::internal {

// A file with more than one hard link.
struct SharedFile {
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  std::uint64_t links = 0;
};

// Counts each shared file once.
class DiskUse {
 public:
  // Returns the bytes of those that are counted already.
  std::uint64_t add(std::span<const SharedFile> files) {
    std::uint64_t bytes = 0;
    for (const SharedFile& file : files) bytes += holders_[file.inode]++ > 0 ? file.size : 0;
    return bytes;
  }

  // Returns the bytes of those that others still hold.
  std::uint64_t remove(std::span<const SharedFile> files) {
    std::uint64_t bytes = 0;
    for (const SharedFile& file : files) bytes += --holders_[file.inode] > 0 ? file.size : 0;
    return bytes;
  }

 private:
  std::unordered_map<std::uint64_t, std::uint64_t> holders_;
};

}  // namespace ckpt::internal
