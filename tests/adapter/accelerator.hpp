#pragma once

#include "adapter/support.hpp"

// The device that accelerator_test.cpp runs on. One file defines it for a simulated one, and another
// for a real GPU.
torch::Device accelerator();

// A tensor that takes this share of what the process can have on the device.
inline torch::Tensor take_share(double share) {
  static const auto capacity = [] {
    auto* allocator = at::getDeviceAllocator(accelerator().type());
    return static_cast<double>(allocator->getMemoryInfo(0).first) +
           static_cast<double>(allocator->getDeviceStats(0).reserved_bytes[0].current);
  }();
  return torch::empty({static_cast<std::int64_t>(share * capacity)},
                      torch::dtype(torch::kUInt8).device(accelerator()));
}

inline at::CachingDeviceAllocator::DeviceStats accelerator_stats() {
  return at::getDeviceAllocator(accelerator().type())->getDeviceStats(0);
}

// A model on the device under a Manager, on a device that is otherwise empty.
struct DeviceTrainer {
  explicit DeviceTrainer(ckpt::Options options = {}) : manager(temp.path, prepared(std::move(options))) {
    auto* allocator = at::getDeviceAllocator(accelerator().type());
    allocator->emptyCache();
    allocator->resetPeakStats(0);
    manager.track("model", ckpt::state_of(model));
    at = manager.resume();
  }

  ckpt::Options prepared(ckpt::Options options) {
    options.health.memory_interval_seconds = 0;
    options.log = warnings.logger();
    return options;
  }

  // A step whose activations take this share of the device.
  ckpt::Advice step(double activations) {
    take_share(activations);
    at.advance();
    return manager.after_step(at);
  }

  TempDir temp;
  Warnings warnings;
  Bag model{{torch::randn({100, 100}).to(accelerator())}};
  ckpt::Manager manager;
  ckpt::Progress at;
};
