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

// Tracks the hard-linked files of a set of checkpoints, so that a total can count each file once.
class DiskUse {
 public:
  // Adds one checkpoint's files, and returns the size of those that were already counted.
  std::uint64_t add(std::span<const SharedFile> files) {
    std::uint64_t bytes = 0;
    for (const SharedFile& file : files) bytes += holders_[file.inode]++ > 0 ? file.size : 0;
    return bytes;
  }

  // Removes one checkpoint's files, and returns the size of those that other checkpoints still hold.
  std::uint64_t remove(std::span<const SharedFile> files) {
    std::uint64_t bytes = 0;
    for (const SharedFile& file : files) bytes += --holders_[file.inode] > 0 ? file.size : 0;
    return bytes;
  }

 private:
  std::unordered_map<std::uint64_t, std::uint64_t> holders_;
};

}  // namespace ckpt::internal
