#include "health/allocator_probe.hpp"

#include <algorithm>

namespace ckpt::internal {
namespace {

// The cache is measured each time the level has risen by a hundredth of the capacity, once less than a
// quarter is free. Another process is assumed to use the device once the capacity has shrunk by a fiftieth.
constexpr std::uint64_t rise_divisor = 100;
constexpr std::uint64_t nearly_full_divisor = 4;
constexpr std::uint64_t neighbour_divisor = 50;

}  // namespace

std::optional<MemoryReading> AllocatorProbe::read(const DeviceMemory& memory, std::uint64_t free) {
  if (memory.limit) free = std::min(free, minus(*memory.limit, memory.reserved));
  const std::uint64_t capacity = memory.reserved + free;
  if (capacity == 0) return std::nullopt;
  largest_capacity_ = std::max(largest_capacity_, capacity);
  has_neighbour_ = largest_capacity_ - capacity > capacity / neighbour_divisor;

  const std::uint64_t peak = memory.allocated + working_.observe(memory.allocated, memory.peak);
  MemoryReading reading{memory.allocated, peak, capacity - unusable_cache(memory, peak, capacity),
                        memory.retries};
  // Only an allocator with fixed blocks has fragments. Expandable segments and cudaMallocAsync report none.
  if (free < reading.working() && memory.fragments > 0U) reading.room_in_fragments = memory.fragments;
  return reading.capacity > 0 ? std::optional(reading) : std::nullopt;
}

// Whatever part of the cache a step has used is room, which also corrects a measurement that was too high.
std::uint64_t AllocatorProbe::unusable_cache(const DeviceMemory& memory, std::uint64_t peak,
                                             std::uint64_t capacity) {
  const std::uint64_t unused = minus(memory.reserved, peak);
  unusable_ = std::min(unusable_, unused);
  const DeviceMemory before = measured_at_ ? *measured_at_ : measured_at_.emplace(memory);
  if (minus(memory.allocated, before.allocated) <= capacity / rise_divisor ||
      capacity - memory.reserved >= capacity / nearly_full_divisor || unused <= capacity / rise_divisor)
    return unusable_;

  measured_at_ = memory;
  device_->empty_cache();
  const std::optional<DeviceMemory> after = device_->memory();
  // An allocator that has neither grown nor given anything back is an arena, and all of that is room.
  if (!after || (after->reserved >= memory.reserved && memory.reserved <= before.reserved)) return unusable_;
  // Fragments stay too, but steps use them again.
  unusable_ = minus(after->reserved, after->allocated + after->fragments.value_or(0));
  // A mark from a graph's capture would count its pool a second time.
  if (unusable_ > capacity / neighbour_divisor) reset_peak();
  return std::min(unusable_, unused);
}

void AllocatorProbe::reset_peak() {
  device_->reset_peak();
  working_ = {};
}

}  // namespace ckpt::internal
