#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/ranks.hpp"
#include "ckpt/value.hpp"

// The interfaces through which the core reaches a framework. ckpt::torch implements both Device and Runtime;
// a trainer with raw device memory implements only Device. Every call comes from the thread that called the
// Manager.
namespace ckpt {

// The statistics of a caching allocator for one device. Sizes are in bytes.
struct DeviceMemory {
  std::uint64_t allocated = 0;
  std::uint64_t reserved = 0;                // allocated, plus the cache
  std::uint64_t peak = 0;                    // the high-water mark of `allocated`
  std::optional<std::uint64_t> free{};       // free on the device, and held by no process's allocator
  std::uint64_t retries = 0;                 // allocations so far that had to flush the cache
  std::optional<std::uint64_t> fragments{};  // the cached bytes that lie in blocks that are partly in use
  std::optional<std::uint64_t> limit{};      // the most that the allocator may reserve, if it has been capped
  bool shares_host_memory = false;           // an integrated GPU, whose memory is the host's RAM
};

// An accelerator that holds tensors. The core reaches device memory only through this interface.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // These two may return before the copy is done. They must allocate nothing on the device, because they are
  // also called when its memory is nearly full.
  virtual void copy_to_host(void* host, const void* device, std::size_t bytes) = 0;
  virtual void copy_to_device(void* device, const void* host, std::size_t bytes) = 0;

  // Copies as copy_to_host() does, but concurrently with the trainer's work, for example on a separate
  // stream. It is called only if Options::overlap is set.
  virtual void copy_to_host_aside(void* host, const void* device, std::size_t bytes) {
    copy_to_host(host, device, bytes);
  }

  // Waits for all work on the device, both the trainer's and the copies above.
  virtual void synchronize() = 0;

  // Allocates page-locked host memory for the copies. If it returns null, ordinary memory is used.
  virtual std::shared_ptr<void> allocate_pinned(std::size_t /*bytes*/) { return nullptr; }

  // Returns the CUDA ordinal, which the core uses to find this device's readings in NVML.
  virtual std::optional<int> cuda_index() const { return std::nullopt; }

  // These three reach the device's caching allocator. If memory() returns nullopt, the health guard judges
  // the device's memory by NVML instead.
  virtual std::optional<DeviceMemory> memory() { return std::nullopt; }
  virtual void reset_peak() {}
  virtual void empty_cache() {}

  // Returns a function that waits for the calls of copy_to_host() and copy_to_device() that have been made so
  // far, as a CUDA event does. If it need not wait for later ones too, the next copy is always under way
  // while the last one is being compressed, or the next one decoded.
  virtual std::function<void()> mark_copies() {
    return [this] { synchronize(); };
  }
};

using Devices = std::vector<std::shared_ptr<Device>>;

// The parts of a framework that belong to no tracked object: its global random number generators, its
// connection to the other ranks, and its out-of-memory errors.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // Returns the state of the global random number generators of the host and of `devices`. The result must
  // hold no tensors.
  virtual Value capture_rng(const Devices& devices) = 0;

  // Restores what capture_rng() returned. Returns an empty string on success, or else the text of a warning
  // that says what could not be restored.
  virtual std::string restore_rng(const Value& saved, const Devices& devices) = 0;

  // A rank that the saved run did not have gets this call instead of restore_rng(), so that it can take the
  // order of the data from `saved`, which is rank 0's random state.
  virtual void adopt_data_order(const Value& /*saved*/) {}

  // Returns the connection to the other ranks. It is called once, and only if the launcher has set RANK and
  // WORLD_SIZE.
  virtual std::shared_ptr<Ranks> ranks() { return nullptr; }

  // Returns whether `error` means that memory ran out. The core recognizes std::bad_alloc by itself, and the
  // messages of the usual GPU libraries. It also asks about the errors that are nested in another.
  virtual bool is_out_of_memory(const std::exception& error) const = 0;

  // Seeds each of those generators anew, from its present state and `salt`. It is called where a run leaves
  // out data, so that a loop that draws its batches at random gets other ones.
  virtual void reseed(std::uint64_t /*salt*/, const Devices& /*devices*/) {}
};

}  // namespace ckpt
