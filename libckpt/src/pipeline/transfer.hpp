#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/device.hpp"
#include "pipeline/host_buffer.hpp"

// Moves bytes between tensors of any layout, on any device, and packed host memory.
namespace ckpt::internal {

// The size of each buffer that a state passes through when it is not staged whole.
inline constexpr std::size_t buffer_bytes = std::size_t{4} << 20;

// A range of a tensor's bytes, counted in row-major order, and the host memory that holds its packed copy.
struct Slice {
  const TensorView* tensor = nullptr;
  std::uint64_t offset = 0;
  std::size_t size = 0;
  std::byte* packed = nullptr;
  // Identifies the buffer that `packed` points into. One device copy must not span two pinned buffers.
  std::size_t buffer = 0;
};

enum class Direction : std::uint8_t { out_of_tensor, into_tensor };

// Throws ErrorCode::invalid_argument if the view's shape, strides, shard or pointer is invalid.
void validate(const TensorView& view);

// Returns a key that is equal for tied tensors and for no others. It is empty for a tensor without elements,
// which is tied to nothing.
std::string tie_key(const TensorView& view);

// Returns the devices that hold these slices, each once, in the order of first use.
Devices devices_of(std::span<const Slice> slices);

std::uint64_t total_bytes(std::span<const Slice> slices);

// Any row-major range of a transposed tensor is spread over all of its memory, so on a device it must be
// moved whole. This returns the room that `slice` needs in a buffer for that: for the first slice of such a
// tensor, the tensor's size, if that is at most `buffer_bytes`.
std::size_t bytes_to_keep_together(const Slice& slice);

// A range of consecutive slices that one worker handles.
struct Job {
  std::size_t first;
  std::size_t end;

  std::span<const Slice> of(std::span<const Slice> slices) const {
    return slices.subspan(first, end - first);
  }
};

// Groups consecutive slices into jobs of up to one chunk's bytes, so that small tensors cost little.
std::vector<Job> jobs_for(std::span<const Slice> slices);

// Copies those of the slices that belong to host tensors, on this thread. It skips a slice whose `packed`
// points into its own tensor.
void copy_host_slices(std::span<const Slice> slices, Direction direction);

// Starts copies to the host that run concurrently with the trainer's work. Device::synchronize() waits for
// them. The slices must belong to row-major tensors on devices.
void start_copies_aside(std::span<const Slice> slices);

// The results of Device::mark_copies(), one for each device.
using CopyMarks = std::vector<std::function<void()>>;
void wait_for_copies(const CopyMarks& marks);

// Copies slices out of and into their tensors. It allocates nothing on a device, and keeps its own host
// buffer between calls.
class Transfer {
 public:
  // Waits for the devices' own work first. The copies are complete when this returns.
  void copy(std::span<const Slice> slices, Direction direction, std::size_t workers);

  // Starts the copies of those of the slices that belong to device tensors.
  CopyMarks start_device_copies(std::span<const Slice> slices, Direction direction);

 private:
  void start_copies(std::span<const Slice> slices, Direction direction);

  HostBuffer bounce_;
};

}  // namespace ckpt::internal
