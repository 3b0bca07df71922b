#pragma once

#include "bridge.hpp"

// The core's interfaces, each passing its calls on to a Python object with the same methods.
namespace ckpt::python {

struct DeviceHandle {
  std::shared_ptr<Device> device;
};

std::shared_ptr<Stateful> stateful_of(nb::object hooks);
std::shared_ptr<Runtime> runtime_of(nb::object hooks);
std::shared_ptr<Ranks> ranks_of(nb::object hooks);

inline void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): Python has only the number
}

}  // namespace ckpt::python
