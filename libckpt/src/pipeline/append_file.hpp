#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "fs/file_system.hpp"
#include "pipeline/host_buffer.hpp"

namespace ckpt::internal {

// A new file that many threads append to. The bytes gather in a ring of blocks, and are written from front to
// back in large, aligned writes. The thread that fills the oldest block writes it, while the others go on
// appending.
// Invariant: at most one thread writes at a time, and a block of the ring is not reused until it is written.
class AppendFile {
 public:
  // With `low_memory`, almost no page cache is used. The ring has about `ring_bytes`, and at least two
  // blocks.
  AppendFile(FileSystem& fs, const Path& path, HostBuffer& ring, std::size_t ring_bytes, bool low_memory);

  // Returns the offset in the file at which the bytes will be stored.
  std::uint64_t append(ByteSpan bytes);

  // Makes the file durable, and returns its size.
  std::uint64_t finish();

 private:
  void write_full_blocks(std::unique_lock<std::mutex>& guard);
  void write(std::uint64_t first_block, std::size_t size);

  bool low_memory_;
  std::vector<std::size_t> filled_;  // The bytes filled in each block of the ring.
  std::byte* ring_;
  std::unique_ptr<WritableFile> file_;
  std::optional<bool> is_direct_;

  std::mutex mutex_;
  std::condition_variable has_room_;
  std::uint64_t size_ = 0;
  std::uint64_t blocks_written_ = 0;
  bool is_writing_ = false;
  std::exception_ptr failure_;
};

}  // namespace ckpt::internal
