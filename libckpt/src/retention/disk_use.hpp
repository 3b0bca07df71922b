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

// Adds up what deleting checkpoints frees. A file counts only when its last hard link goes.
class FreedBytes {
 public:
  void add(std::uint64_t unshared_bytes, std::span<const SharedFile> files) {
    total_ += unshared_bytes;
    for (const SharedFile& file : files)
      total_ += --links_left_.try_emplace(file.inode, file.links).first->second == 0 ? file.size : 0;
  }

  std::uint64_t total() const { return total_; }

 private:
  std::uint64_t total_ = 0;
  std::unordered_map<std::uint64_t, std::uint64_t> links_left_;
};

}  // namespace ckpt::internal
