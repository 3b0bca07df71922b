#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "fs/file_system.hpp"
#include "pipeline/host_buffer.hpp"

namespace ckpt::internal {

// A new file that many threads append to. The bytes gather in a ring of blocks, and go out front to back
// in large aligned writes. The thread that completes the oldest block writes, while the others go on.
class AppendFile {
 public:
  // `low_memory` uses little of the ring, and next to no page cache.
  AppendFile(FileSystem& fs, const Path& path, HostBuffer& ring, bool low_memory);

  // Returns where in the file they will be.
  std::uint64_t append(ByteSpan bytes);

  // Makes the file durable, and returns its size.
  std::uint64_t finish();

 private:
  void write_full_blocks(std::unique_lock<std::mutex>& guard);
  void write(std::uint64_t first_block, std::size_t size);

  bool low_memory_;
  std::vector<std::size_t> filled_;  // of each block of the ring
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
