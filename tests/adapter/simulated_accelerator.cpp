// A device for LibTorch's PrivateUse1 slot: a caching allocator under a hard cap, copies and statistics, and
// no arithmetic. Its addresses can't be touched by the host, and its copies happen only when it is waited
// for.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/library.h>

#include "adapter/accelerator.hpp"
#include "adapter/simulated_accelerator.hpp"

namespace {

constexpr std::int64_t capacity = std::int64_t{512} << 20;
constexpr std::uintptr_t device_bit = std::uintptr_t{1} << 62;
const torch::Device simulated(at::kPrivateUse1, 0);

void* toggled(const void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) ^ device_bit);
}

std::vector<std::function<void()>> queued_copies;

void finish_copies() {
  for (const auto& copy : std::exchange(queued_copies, {})) copy();
}

struct SimulatedAllocator final : c10::DeviceAllocator {
  struct Allocation {
    void* memory;
    std::size_t size;
  };

  c10::DataPtr allocate(std::size_t size) override;
  void copy_data(void* to, const void* from, std::size_t size) const override {
    std::memcpy(toggled(to), toggled(from), size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    stats.reserved_bytes[0].current = stats.allocated_bytes[0].current;
  }
  void recordStream(const c10::DataPtr& /*memory*/, c10::Stream /*stream*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    // Its cache is one piece that any allocation fits into.
    stats.inactive_split_bytes[0].current =
        stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override { stats.allocated_bytes[0].reset_peak(); }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex /*device*/) override {
    TORCH_CHECK(!simulation.memory_info_fails, "this query is not supported");
    return {capacity - simulation.others_bytes - stats.reserved_bytes[0].current, capacity};
  }

  c10::CachingDeviceAllocator::DeviceStats stats;
};

SimulatedAllocator allocator;

c10::DataPtr SimulatedAllocator::allocate(std::size_t size) {
  const std::int64_t needed = stats.allocated_bytes[0].current + static_cast<std::int64_t>(size);
  TORCH_CHECK_WITH(OutOfMemoryError, needed <= capacity - simulation.others_bytes,
                   "the simulated device is out of memory");
  stats.num_alloc_retries += simulation.retries ? 1 : 0;
  stats.allocation[0].increase(1);
  stats.allocated_bytes[0].increase(size);
  stats.reserved_bytes[0].current = std::max(stats.reserved_bytes[0].current, needed);
  void* memory =
      mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const auto release = [](void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    finish_copies();
    munmap(allocation->memory, allocation->size + 1);
    allocator.stats.allocated_bytes[0].decrease(allocation->size);
  };
  return {toggled(memory), new Allocation{memory, size}, release, simulated};
}

struct SimulatedGuard final : c10::impl::NoOpDeviceGuardImpl<at::kPrivateUse1> {
  c10::Device getDevice() const override { return simulated; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return simulated; }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { finish_copies(); }
};

struct SimulatedHooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    ++simulation.pinned_requests;
    return c10::GetCPUAllocator();
  }
};

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pin*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                         std::optional<bool> /*pin*/) {
  return at::detail::empty_strided_generic(size, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  TORCH_CHECK(from.is_contiguous() && to.is_contiguous() && from.dtype() == to.dtype(),
              "a real device would allocate for this copy");
  const auto address = [](const at::Tensor& it) {
    return it.is_cpu() ? it.data_ptr() : toggled(it.data_ptr());
  };
  queued_copies.emplace_back([target = address(to), source = address(from), size = to.nbytes()] {
    std::memcpy(target, source, size);
  });
  if (!non_blocking) finish_copies();
  return to;
}

}  // namespace

torch::Device accelerator() {
  static const bool registered = [] {
    static SimulatedGuard guard;
    static const c10::impl::DeviceGuardImplRegistrar registrar(at::kPrivateUse1, &guard);
    static torch::Library kernels(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__,
                                  __LINE__);
    kernels.impl("empty.memory_format", empty)
        .impl("empty_strided", empty_strided)
        .impl("_copy_from", copy_from);
    kernels.impl("as_strided", at::native::as_strided_tensorimpl);
    c10::SetAllocator(at::kPrivateUse1, &allocator);
    at::RegisterPrivateUse1HooksInterface(new SimulatedHooks);
    return true;
  }();
  static_cast<void>(registered);
  return simulated;
}
