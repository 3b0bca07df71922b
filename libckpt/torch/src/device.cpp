#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "adapter.hpp"

namespace ckpt::internal {
namespace {

at::Tensor byte_tensor(const void* data, std::size_t bytes, at::Device device) {
  return at::for_blob(const_cast<void*>(data), {static_cast<std::int64_t>(bytes)})
      .options(at::dtype(at::kByte).device(device))
      .target_device(device)
      .make_tensor();
}

// LibTorch has no device-neutral way to ask whether a GPU is integrated, but such a one reports the host's
// RAM.
bool is_size_of_ram(std::size_t bytes) {
  static const std::int64_t ram = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::abs(static_cast<std::int64_t>(bytes) - ram) < std::int64_t{4} << 20;
}

// This class uses only LibTorch's device-neutral calls, so it needs no CUDA header and works with any
// accelerator.
class TorchDevice final : public Device {
 public:
  explicit TorchDevice(at::Device device)
      : device_(device), allocator_(dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))) {}

  at::Device device() const { return device_; }
  std::string name() const override { return device_.str(); }

  // The copy runs on the caller's current stream. It copies raw bytes, so LibTorch needs no temporary tensor
  // on the device.
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    byte_tensor(host, bytes, at::kCPU).copy_(byte_tensor(device, bytes, device_), /*non_blocking=*/true);
  }

  void copy_to_host_aside(void* host, const void* device, std::size_t bytes) override {
    if (!device_.is_cuda()) return copy_to_host(host, device, bytes);
    std::call_once(has_stream_,
                   [&] { stream_ = c10::impl::VirtualGuardImpl(device_.type()).getNewStream(device_); });
    const c10::OptionalStreamGuard guard(stream_);
    copy_to_host(host, device, bytes);
  }

  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    byte_tensor(device, bytes, device_).copy_(byte_tensor(host, bytes, at::kCPU), /*non_blocking=*/true);
  }

  void synchronize() override {
    c10::impl::VirtualGuardImpl(device_.type()).synchronizeDevice(device_.index());
  }

  // Not every kind of device has events.
  std::function<void()> mark_copies() override {
    if (!device_.is_cuda()) return Device::mark_copies();
    try {
      const auto event = std::make_shared<c10::Event>(device_.type());
      event->record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
      return [event] { event->synchronize(); };
    } catch (const c10::Error&) {
      return Device::mark_copies();  // A card that is full may have no room even for an event.
    }
  }

  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    try {
      // Without the guard, CUDA would create a context on device 0.
      const c10::DeviceGuard guard(device_);
      auto* pinned =
          new at::DataPtr(at::globalContext().getPinnedMemoryAllocator(device_.type())->allocate(bytes));
      return {pinned->get(), [pinned, type = device_.type()](void* /*memory*/) {
                delete pinned;
                // Staging memory is released when the host runs short, so it must not linger in LibTorch's
                // cache.
                if (at::HostAllocator* cache = at::getHostAllocator(type)) cache->empty_cache();
              }};
    } catch (const c10::Error&) {
      return nullptr;
    }
  }

  std::optional<int> cuda_index() const override {
    return device_.is_cuda() || device_.is_privateuseone() ? std::optional<int>(device_.index())
                                                           : std::nullopt;
  }

  std::optional<DeviceMemory> memory() override {
    std::optional<DeviceMemory> memory;
    try {
      if (!allocator_) return memory;
      const auto stats = allocator_->getDeviceStats(device_.index());
      constexpr auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
      memory = {.allocated = static_cast<std::uint64_t>(stats.allocated_bytes[all].current),
                .reserved = static_cast<std::uint64_t>(stats.reserved_bytes[all].current),
                .peak = static_cast<std::uint64_t>(stats.allocated_bytes[all].peak),
                .retries = static_cast<std::uint64_t>(stats.num_alloc_retries),
                .fragments = static_cast<std::uint64_t>(stats.inactive_split_bytes[all].current)};
      // With expandable segments, the few fixed blocks that may be left are not those that a step reuses.
      if (c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments())
        memory->fragments.reset();
      const auto [free, total] = allocator_->getMemoryInfo(device_.index());
      memory->free = free;
      memory->shares_host_memory = is_size_of_ram(total);
    } catch (const c10::Error&) {
      // Ignored: the readings that were not set stay unknown.
    }
    return memory;
  }

  void reset_peak() override {
    if (allocator_) allocator_->resetPeakStats(device_.index());
  }

  void empty_cache() override {
    if (allocator_) allocator_->emptyCache();
  }

 private:
  at::Device device_;
  c10::DeviceAllocator* allocator_;
  std::once_flag has_stream_;
  std::optional<c10::Stream> stream_;
};

}  // namespace

std::shared_ptr<Device> device_for(at::Device device) {
  if (device.is_cpu()) return nullptr;
  static std::mutex mutex;
  static std::unordered_map<at::Device, std::shared_ptr<Device>> known;
  const std::scoped_lock guard(mutex);
  std::shared_ptr<Device>& slot = known[device];
  if (!slot) slot = std::make_shared<TorchDevice>(device);
  return slot;
}

std::optional<at::Device> torch_device_of(const Device& device) {
  const auto* ours = dynamic_cast<const TorchDevice*>(&device);
  return ours ? std::optional(ours->device()) : std::nullopt;
}

}  // namespace ckpt::internal
