#include "pipeline/host_buffer.hpp"

#include <sys/mman.h>

#include <new>

namespace ckpt::internal {
namespace {

std::shared_ptr<void> map_memory(std::size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, size, MADV_HUGEPAGE);
  // Without this, forking a data loader's worker would make the pages copy-on-write, and the next snapshot
  // would copy every page twice.
  madvise(memory, size, MADV_WIPEONFORK);
  return {memory, [size](void* it) { munmap(it, size); }};
}

}  // namespace

std::byte* HostBuffer::reserve(std::size_t size, Device* device) {
  if (!holds(size, device)) {
    *this = {};
    if (device) memory_ = device->allocate_pinned(size);
    is_pinned_ = memory_ != nullptr;
    if (!memory_) memory_ = map_memory(size);
    size_ = size;
    for_device_ = device != nullptr;
  }
  return static_cast<std::byte*>(memory_.get());
}

}  // namespace ckpt::internal
