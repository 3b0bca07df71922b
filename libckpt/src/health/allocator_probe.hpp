#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "ckpt/device.hpp"
#include "health/memory_reading.hpp"

namespace ckpt::internal {

// Turns the statistics of one device's caching allocator into readings.
//
// The cache counts as room, except for the part that ordinary allocations can't use, such as a CUDA graph's
// private pool. No statistic gives that part in every allocator and version, so it is measured: when the
// level rises on a nearly full device, the probe empties the cache and looks at what stays.
class AllocatorProbe {
 public:
  explicit AllocatorProbe(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  // `free` is what the allocator could still get from the device.
  std::optional<MemoryReading> read(const DeviceMemory& memory, std::uint64_t free);

  void reset_peak();

  // Whether another process seems to be taking the device's memory.
  bool has_neighbour() const { return has_neighbour_; }

  Device& device() const { return *device_; }

 private:
  std::uint64_t unusable_cache(const DeviceMemory& memory, std::uint64_t peak, std::uint64_t capacity);

  std::shared_ptr<Device> device_;
  WorkingMemory working_;
  std::optional<DeviceMemory> measured_at_;  // The first reading, or the one before the last measurement.
  std::uint64_t unusable_ = 0;
  std::uint64_t largest_capacity_ = 0;
  bool has_neighbour_ = false;
};

}  // namespace ckpt::internal
