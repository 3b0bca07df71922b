#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "mirror/remote.hpp"

namespace ckpt::internal {

// Turns many small reads of remote files into few large downloads. A read that misses fetches the next batch
// of the ranges that were announced, several at a time. Any thread may use it.
//
// Invariant: it holds little more than one batch in memory, and downloads at most a twentieth more than was
// asked for.
class RangeCache {
 public:
  struct Range {
    std::string name;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;

    auto operator<=>(const Range&) const = default;
    bool has(const std::string& file, std::uint64_t at) const {
      return at >= offset && at - offset < size && file == name;
    }
  };

  explicit RangeCache(std::shared_ptr<Remote> remote) : remote_(std::move(remote)) {}

  void expect(Range range);

  // Fills the start of `buffer`, and returns how much. That is 0 if the file is missing or ends before
  // `offset`.
  std::size_t read(const std::string& name, std::uint64_t offset, std::span<std::byte> buffer);

 private:
  struct Block {
    Range range;
    Bytes bytes{};
  };

  std::shared_ptr<const Block> block_with(const std::string& name, std::uint64_t offset) const;
  std::vector<Range> take_batch(const Range& wanted);
  void download(const std::vector<Range>& ranges);

  std::shared_ptr<Remote> remote_;
  std::mutex mutex_;  // Guards the fields below, and is held during a download.
  std::deque<Range> expected_;
  std::set<Range> is_expected_;
  std::deque<std::shared_ptr<const Block>> blocks_;  // Oldest first.
};

}  // namespace ckpt::internal
