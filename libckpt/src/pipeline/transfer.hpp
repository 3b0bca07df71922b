#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/device.hpp"
#include "pipeline/host_buffer.hpp"

// Moves bytes between tensors of any layout, on any device, and packed host memory.
namespace ckpt::internal {

// How much of a state passes through memory at a time when it is not staged whole.
inline constexpr std::size_t window_bytes = std::size_t{16} << 20;

// A run of a tensor's bytes, counted in row-major order, and its place in host memory.
struct Slice {
  const TensorView* tensor = nullptr;
  std::uint64_t offset = 0;
  std::size_t size = 0;
  std::byte* packed = nullptr;
  std::size_t buffer = 0;  // a device copy must not cross from one pinned buffer into the next
};

enum class Direction : std::uint8_t { out_of_tensor, into_tensor };

// Throws ErrorCode::invalid_argument for a view that can't be walked.
void validate(const TensorView& view);

// Equal for tied tensors, and for no others. Empty for a tensor without elements, which is tied to nothing.
std::string tie_key(const TensorView& view);

// The devices that hold these slices, each once, in the order of first use.
Devices devices_of(std::span<const Slice> slices);

struct Job {
  std::size_t first;
  std::size_t end;
};

// Groups consecutive slices into jobs of up to one chunk's bytes, so that small tensors cost little.
std::vector<Job> jobs_for(std::span<const Slice> slices);

// For row-major tensors on devices. The copies run beside the trainer's work, until Device::synchronize().
void start_copies_aside(std::span<const Slice> slices);

class Transfer {
 public:
  // Done on return. Allocates nothing on a device. Slices that point into their own tensor are skipped.
  void copy(std::span<const Slice> slices, Direction direction, std::size_t workers);

  // Gives `packed` a value for as many slices as possible, and returns how many: row-major host tensors
  // stand for themselves, and the rest share one fixed buffer.
  std::size_t place_in_window(std::span<Slice> slices);

 private:
  void copy_on_device(const Slice& slice, Direction direction);

  HostBuffer window_;
  HostBuffer bounce_;
};

}  // namespace ckpt::internal
