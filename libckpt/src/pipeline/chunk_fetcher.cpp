#include "pipeline/chunk_fetcher.hpp"

#include "fs/files.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t prefetch_bytes = std::uint64_t{32} << 20;

// A shorter read would wait for the disk longer than it saves.
constexpr std::uint64_t least_direct_bytes = std::uint64_t{128} << 10;

}  // namespace

ChunkFetcher::Run ChunkFetcher::run_from(std::size_t first, std::size_t end) const {
  const StoredChunk& start = chunks_[first];
  Run run{first + 1, start.chunk->size};
  for (; run.end < end; ++run.end) {
    const StoredChunk& next = chunks_[run.end];
    if (next.piece->file != start.piece->file || next.chunk->offset != start.chunk->offset + run.size ||
        run.size + next.chunk->size > chunk_bytes)
      break;
    run.size += next.chunk->size;
  }
  return run;
}

bool ChunkFetcher::bypasses_cache(std::size_t first, const Run& run, ReadableFile& file) const {
  return chunks_[first].may_bypass_cache && run.size >= least_direct_bytes && file.can_bypass_cache();
}

// The threads read out of order, which defeats the kernel's own read-ahead.
void ChunkFetcher::prefetch(std::size_t last) {
  std::unique_lock guard(mutex_);
  const std::size_t first = prefetched_;
  for (; prefetched_ < chunks_.size() && (bytes_ahead_ < prefetch_bytes || prefetched_ <= last);
       ++prefetched_)
    bytes_ahead_ += chunks_[prefetched_].chunk->size;
  for (; started_ <= last; ++started_) bytes_ahead_ -= chunks_[started_].chunk->size;
  const std::size_t end = prefetched_;
  guard.unlock();
  for (std::size_t next = first; next < end;) {
    const Run run = run_from(next, end);
    const auto file = files_.open(chunks_[next].piece->file);
    if (!bypasses_cache(next, run, *file)) file->prefetch(chunks_[next].chunk->offset, run.size);
    next = run.end;
  }
}

ByteSpan ChunkFetcher::fetch(Job job, std::byte* memory) {
  prefetch(job.end - 1);
  const Run run = run_from(job.first, job.end);
  const auto file = files_.open(chunks_[job.first].piece->file);
  const std::uint64_t offset = chunks_[job.first].chunk->offset;
  if (bypasses_cache(job.first, run, *file) && !file->is_cached(offset + run.size / 2)) {
    const std::size_t head = offset % direct_alignment, needed = head + run.size;
    const std::size_t size = (needed + direct_alignment - 1) / direct_alignment * direct_alignment;
    if (file->read_past_cache(offset - head, {memory, size}) >= needed) return {memory + head, run.size};
  }
  return {memory, read_all(*file, offset, {memory, run.size})};
}

}  // namespace ckpt::internal
