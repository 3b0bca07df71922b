#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/ranks.hpp"
#include "ckpt/value.hpp"

// What the core needs from a framework. ckpt::torch implements both classes; a trainer with raw device
// memory implements Device. Every call comes from the thread that called the Manager.
namespace ckpt {

// A caching allocator's view of one device, in bytes.
struct DeviceMemory {
  std::uint64_t allocated = 0;
  std::uint64_t reserved = 0;                // allocated, plus the cache
  std::uint64_t peak = 0;                    // the high-water mark of `allocated`
  std::optional<std::uint64_t> free{};       // on the device, outside any process's allocator
  std::uint64_t retries = 0;                 // allocations so far that had to flush the cache
  std::optional<std::uint64_t> fragments{};  // of the cache: the free parts of blocks that are partly in use
};

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // These may return before the copy is done. They must allocate nothing on the device.
  virtual void copy_to_host(void* host, const void* device, std::size_t bytes) = 0;
  virtual void copy_to_device(void* device, const void* host, std::size_t bytes) = 0;

  // The same beside the trainer's work, as on a stream of its own. Only Options::overlap calls it.
  virtual void copy_to_host_aside(void* host, const void* device, std::size_t bytes) {
    copy_to_host(host, device, bytes);
  }

  // Waits for all work on the device: the trainer's, and the copies above.
  virtual void synchronize() = 0;

  // Null means ordinary memory will do.
  virtual std::shared_ptr<void> allocate_pinned(std::size_t /*bytes*/) { return nullptr; }

  // The CUDA ordinal, by which NVML's readings are found.
  virtual std::optional<int> cuda_index() const { return std::nullopt; }

  // Without an answer here, memory is judged by NVML.
  virtual std::optional<DeviceMemory> memory() { return std::nullopt; }
  virtual void reset_peak() {}
  virtual void empty_cache() {}
};

using Devices = std::vector<std::shared_ptr<Device>>;

class Runtime {
 public:
  virtual ~Runtime() = default;

  // The global random number generators of the host and of `devices`. No tensors.
  virtual Value capture_rng(const Devices& devices) = 0;

  // Returns what could not be restored, for a warning; or nothing.
  virtual std::string restore_rng(const Value& saved, const Devices& devices) = 0;

  // In place of restore_rng, on a rank that the saved run did not have. `saved` is rank 0's.
  virtual void adopt_data_order(const Value& /*saved*/) {}

  // Asked once, and only if the launcher has set RANK and WORLD_SIZE.
  virtual std::shared_ptr<Ranks> ranks() { return nullptr; }

  // std::bad_alloc counts without asking.
  virtual bool is_out_of_memory(const std::exception& error) const = 0;
};

}  // namespace ckpt
