#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "formats/native/index.hpp"
#include "pipeline/data_files.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// A chunk to be read, and the tensor and the piece that it belongs to.
struct StoredChunk {
  std::size_t id;
  const Piece* piece;
  const Chunk* chunk;
  bool may_bypass_cache = false;
};

// Reads the stored bytes of a list of chunks, for threads that take them in about that order.
//
// What is not in the page cache is read from a local disk directly, which takes no processor time. A thread
// then waits for its own read, so there must be more threads than cores. All other reads are prefetched.
class ChunkFetcher {
 public:
  ChunkFetcher(DataFiles& files, std::span<const StoredChunk> chunks) : files_(files), chunks_(chunks) {}

  // Reads the first chunk of `job` into `memory`, together with those of the job that follow it in its file.
  // Returns their bytes, which are fewer if the file ends early. The memory must have `room` bytes, and start
  // a page.
  static constexpr std::size_t room = chunk_bytes + 2 * direct_alignment;
  ByteSpan fetch(Job job, std::byte* memory);

 private:
  // Chunks that are adjacent in one file.
  struct Run {
    std::size_t end;
    std::uint64_t size;
  };

  Run run_from(std::size_t first, std::size_t end) const;
  bool bypasses_cache(std::size_t first, const Run& run, ReadableFile& file) const;
  void prefetch(std::size_t last);

  DataFiles& files_;
  std::span<const StoredChunk> chunks_;

  std::mutex mutex_;  // Guards the fields below.
  std::size_t prefetched_ = 0;
  std::size_t started_ = 0;
  std::uint64_t bytes_ahead_ = 0;
};

}  // namespace ckpt::internal
