#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ckpt/device.hpp"
#include "pipeline/host_buffer.hpp"

// Moves bytes between tensors of any layout, on any device, and packed host memory.
namespace ckpt::internal {

// When a state is not staged whole, this much of it passes through host memory at a time.
inline constexpr std::size_t window_bytes = std::size_t{16} << 20;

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

// A range of consecutive slices that one worker handles.
struct Job {
  std::size_t first;
  std::size_t end;
};

// Groups consecutive slices into jobs of up to one chunk's bytes, so that small tensors cost little.
std::vector<Job> jobs_for(std::span<const Slice> slices);

// Starts copies to the host that run concurrently with the trainer's work. Device::synchronize() waits for
// them. The slices must belong to row-major tensors on devices.
void start_copies_aside(std::span<const Slice> slices);

// Copies slices out of and into their tensors, and keeps the host buffers for that between calls.
class Transfer {
 public:
  // The copies are complete when this returns. It allocates nothing on a device, and skips slices whose
  // `packed` points into their own tensor.
  void copy(std::span<const Slice> slices, Direction direction, std::size_t workers);

  // Sets `packed` for as many leading slices as possible, and returns how many. A slice of a row-major host
  // tensor points into that tensor. The others get room in one buffer of `window_bytes`.
  std::size_t place_in_window(std::span<Slice> slices);

 private:
  void copy_on_device(const Slice& slice, Direction direction);

  HostBuffer window_;
  HostBuffer bounce_;
};

}  // namespace ckpt::internal
