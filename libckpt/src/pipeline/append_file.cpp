#include "pipeline/append_file.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "base/work.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t block_bytes = std::size_t{2} << 20;

}  // namespace

AppendFile::AppendFile(FileSystem& fs, const Path& path, HostBuffer& ring, std::size_t ring_bytes,
                       bool low_memory)
    : low_memory_(low_memory),
      filled_(std::max<std::size_t>(ring_bytes / block_bytes, 2)),
      ring_(ring.reserve(filled_.size() * block_bytes, nullptr)),
      file_(fs.create(path)) {}

std::uint64_t AppendFile::append(ByteSpan bytes) {
  std::unique_lock guard(mutex_);
  const std::uint64_t start = std::exchange(size_, size_ + bytes.size());
  for (std::uint64_t offset = start; !bytes.empty();) {
    const std::uint64_t block = offset / block_bytes;
    has_room_.wait(guard, [&] { return failure_ || block < blocks_written_ + filled_.size(); });
    if (failure_) std::rethrow_exception(failure_);
    const std::size_t size = std::min(bytes.size(), block_bytes - offset % block_bytes);
    guard.unlock();
    std::memcpy(ring_ + offset % (filled_.size() * block_bytes), bytes.data(), size);
    guard.lock();
    filled_[block % filled_.size()] += size;
    offset += size;
    bytes = bytes.subspan(size);
    // While the ring has room, all of the bytes are copied before anything is written. Otherwise the next
    // block would have to wait for the rest of them until the write was done.
    if (bytes.empty() || offset / block_bytes >= blocks_written_ + filled_.size()) write_full_blocks(guard);
  }
  return start;
}

void AppendFile::write_full_blocks(std::unique_lock<std::mutex>& guard) {
  while (!is_writing_) {
    const std::uint64_t first = blocks_written_;
    const std::span<std::size_t> ahead = std::span(filled_).subspan(first % filled_.size());
    std::size_t count = 0;
    while (count < std::min(ahead.size(), filled_.size() / 2) && ahead[count] == block_bytes) ++count;
    if (count == 0) return;
    is_writing_ = true;
    guard.unlock();
    try {
      write(first, count * block_bytes);
    } catch (...) {
      guard.lock();
      failure_ = std::current_exception();
      has_room_.notify_all();
      throw;
    }
    guard.lock();
    std::ranges::fill(ahead.first(count), 0);
    blocks_written_ += count;
    is_writing_ = false;
    has_room_.notify_all();
  }
}

void AppendFile::write(std::uint64_t first_block, std::size_t size) {
  if (!is_direct_) is_direct_ = size >= block_bytes && file_->bypass_cache();
  write_all(*file_, {ring_ + first_block % filled_.size() * block_bytes, size});
  ++work_counts().disk;
  if (is_direct_ == true || size < block_bytes) return;
  if (low_memory_) {
    file_->evict(first_block * block_bytes, size);
  } else {
    file_->start_writeback(first_block * block_bytes, size);
  }
}

std::uint64_t AppendFile::finish() {
  write(blocks_written_, size_ % block_bytes);
  file_->sync();
  file_->close();
  return size_;
}

}  // namespace ckpt::internal
