#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

namespace ckpt::internal {

inline std::uint64_t minus(std::uint64_t a, std::uint64_t b) { return a > b ? a - b : 0; }

// A reading of one pool of memory, in bytes. A pool is a GPU, a cgroup or the machine's RAM.
struct MemoryReading {
  std::uint64_t level = 0;     // The use now, between steps.
  std::uint64_t peak = 0;      // The highest use within a step, which is where memory runs out.
  std::uint64_t capacity = 0;  // The most that this process can have.
  std::uint64_t retries = 0;

  // How far the level can rise before it splits a cached block that a step needs whole, and that the device
  // has no room to replace. It is empty if that can't happen.
  std::optional<std::uint64_t> room_in_fragments{};

  double pressure() const { return static_cast<double>(peak) / static_cast<double>(capacity); }
  std::uint64_t working() const { return minus(peak, level); }
};

// The point in training at which a reading is taken.
struct Moment {
  std::int64_t step = 0;
  double seconds = 0;
  double steps_until_safe = 0;  // The steps until the next scheduled checkpoint would be durable.
};

// Derives a step's working memory from a high-water mark. The mark stays up when the level falls, so its
// distance from the level is measured only when it moves.
class WorkingMemory {
 public:
  std::uint64_t observe(std::uint64_t level, std::uint64_t mark) {
    const std::uint64_t level_before = std::exchange(level_, level);
    if (std::exchange(mark_, mark) != mark) working_ = minus(mark, std::max(level, level_before));
    return std::min(working_, minus(mark, level));
  }

 private:
  std::uint64_t level_ = 0;
  std::uint64_t mark_ = 0;
  std::uint64_t working_ = 0;
};

}  // namespace ckpt::internal
