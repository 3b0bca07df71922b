#pragma once

#include <cstddef>
#include <memory>

#include "ckpt/device.hpp"

namespace ckpt::internal {

// Uninitialized host memory that goes back to the system when it is released.
class HostBuffer {
 public:
  // Makes it at least `size` bytes, pinned if there is a device and it can pin. Old content is lost.
  std::byte* reserve(std::size_t size, Device* device);

  std::size_t size() const { return size_; }

 private:
  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
  bool for_device_ = false;
};

}  // namespace ckpt::internal
