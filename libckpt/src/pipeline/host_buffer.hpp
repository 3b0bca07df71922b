#pragma once

#include <cstddef>
#include <memory>

#include "ckpt/device.hpp"

namespace ckpt::internal {

// Uninitialized host memory that goes back to the system when it is released.
class HostBuffer {
 public:
  // Returns at least `size` bytes, which are pinned if `device` is given and can pin memory. The old content
  // may be lost.
  std::byte* reserve(std::size_t size, Device* device);

  // Whether reserve() would return the present memory.
  bool holds(std::size_t size, const Device* device) const {
    return size <= size_ && (!device || for_device_);
  }
  std::size_t size() const { return size_; }
  bool is_pinned() const { return is_pinned_; }

 private:
  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
  bool for_device_ = false;
  bool is_pinned_ = false;
};

}  // namespace ckpt::internal
