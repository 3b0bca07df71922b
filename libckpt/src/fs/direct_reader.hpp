#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "fs/descriptor.hpp"

namespace ckpt::internal {

// Direct I/O pays on a local disk, where filling the page cache costs as much as compressing the data.
// Network file systems need the cache to hide their latency.
bool is_on_local_disk(const Descriptor& file);

// Implements the methods of ReadableFile that bypass the page cache.
class DirectReader {
 public:
  // Returns null if the file can't be read that way, or not with any gain.
  static std::unique_ptr<DirectReader> open(const Descriptor& file, std::uint64_t size);

  DirectReader(const Descriptor& file, std::uint64_t size);
  DirectReader(const DirectReader&) = delete;
  DirectReader& operator=(const DirectReader&) = delete;
  ~DirectReader();

  bool is_cached(std::uint64_t offset) const;
  std::size_t read(std::uint64_t offset, std::span<std::byte> buffer) const;

 private:
  Descriptor direct_;
  std::uint64_t size_;
  void* mapping_;  // It can't be accessed, and only lets the kernel say which pages it has cached.
};

}  // namespace ckpt::internal
