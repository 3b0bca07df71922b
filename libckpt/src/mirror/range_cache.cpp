#include "mirror/range_cache.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/parallel.hpp"

namespace ckpt::internal {
namespace {

using Range = RangeCache::Range;

// One stream from a bucket is slower than a disk, and each download costs the start of a process.
constexpr std::size_t download_streams = 4;
constexpr std::uint64_t longest_download = std::uint64_t{64} << 20;
constexpr std::uint64_t batch_bytes = download_streams * longest_download;
constexpr std::uint64_t most_held_bytes = batch_bytes + longest_download;

std::uint64_t size_of_all(const std::vector<Range>& ranges) {
  return std::accumulate(ranges.begin(), ranges.end(), std::uint64_t{0},
                         [](std::uint64_t sum, const Range& it) { return sum + it.size; });
}

// Joins ranges across the smallest gaps between them. A download that has reached `longest_download` is not
// extended.
std::vector<Range> as_downloads(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  std::vector<std::pair<std::uint64_t, std::size_t>> gaps;
  for (std::size_t next = 1; next < ranges.size(); ++next) {
    const Range &before = ranges[next - 1], &range = ranges[next];
    if (before.name == range.name)
      gaps.emplace_back(range.offset - std::min(range.offset, before.offset + before.size), next);
  }
  std::ranges::sort(gaps);
  std::vector<bool> is_joined(ranges.size());
  std::uint64_t spare = size_of_all(ranges) / 20;
  for (const auto& [gap, position] : gaps) {
    if (gap > spare) break;
    spare -= gap;
    is_joined[position] = true;
  }
  std::vector<Range> downloads;
  for (std::size_t next = 0; next < ranges.size(); ++next) {
    const Range& range = ranges[next];
    if (is_joined[next] && downloads.back().size < longest_download) {
      downloads.back().size =
          std::max(downloads.back().size, range.offset + range.size - downloads.back().offset);
    } else {
      downloads.push_back(range);
    }
  }
  return downloads;
}

}  // namespace

void RangeCache::expect(Range range) {
  const std::scoped_lock guard(mutex_);
  if (range.size > 0 && !block_with(range.name, range.offset) && is_expected_.insert(range).second)
    expected_.push_back(std::move(range));
}

std::shared_ptr<const RangeCache::Block> RangeCache::block_with(const std::string& name,
                                                                std::uint64_t offset) const {
  const auto found = std::find_if(blocks_.rbegin(), blocks_.rend(),
                                  [&](const auto& it) { return it->range.has(name, offset); });
  return found == blocks_.rend() ? nullptr : *found;
}

// Threads read a little out of order, so the batch starts before the wanted range if others are waiting
// there.
std::vector<Range> RangeCache::take_batch(const Range& wanted) {
  auto first =
      std::ranges::find_if(expected_, [&](const Range& it) { return it.has(wanted.name, wanted.offset); });
  if (first == expected_.end()) return {wanted};
  auto end = std::next(first);
  std::uint64_t bytes = first->size;
  while (first != expected_.begin() && bytes < longest_download) bytes += (--first)->size;
  while (end != expected_.end() && bytes + end->size <= batch_bytes) bytes += end++->size;
  std::vector<Range> batch(first, end);
  for (const Range& range : batch) is_expected_.erase(range);
  expected_.erase(first, end);
  return batch;
}

void RangeCache::download(const std::vector<Range>& ranges) {
  std::uint64_t held = size_of_all(ranges);
  for (const auto& block : blocks_) held += block->range.size;
  for (; !blocks_.empty() && held > most_held_bytes; blocks_.pop_front()) held -= blocks_.front()->range.size;
  std::vector<Block> blocks(ranges.size());
  parallel_for(ranges.size(), download_streams, [&](std::size_t job, std::size_t /*worker*/) {
    auto& [range, bytes] = blocks[job] = {ranges[job]};
    bytes.reserve(range.size);
    remote_->read(range.name, range.offset, range.size,
                  [&](ByteSpan part) { bytes.insert(bytes.end(), part.begin(), part.end()); });
    range.size = bytes.size();
  });
  for (Block& block : blocks) blocks_.push_back(std::make_shared<Block>(std::move(block)));
}

std::size_t RangeCache::read(const std::string& name, std::uint64_t offset, std::span<std::byte> buffer) {
  std::unique_lock guard(mutex_);
  if (!block_with(name, offset)) download(as_downloads(take_batch({name, offset, buffer.size()})));
  const std::shared_ptr<const Block> block = block_with(name, offset);
  guard.unlock();
  if (!block) return 0;
  const ByteSpan rest = ByteSpan(block->bytes).subspan(offset - block->range.offset);
  const std::size_t count = std::min(rest.size(), buffer.size());
  std::ranges::copy(rest.first(count), buffer.begin());
  return count;
}

}  // namespace ckpt::internal
