#pragma once

#include <cstdint>
#include <memory>

#include "bridge.hpp"

// Converts between a Value and a plain Python tree of None, bool, int, float, str, bytes, list, tuple, dict,
// Tagged, TensorView and SavedTensor. The Python package turns all other types into these.
namespace ckpt::python {

// Python's TensorView.
struct OwnedView {
  TensorView view;
  nb::object owner;
};

// Python's TensorViews: a container of views that is converted already. to_value() takes it, and only once.
struct OwnedViews {
  std::optional<Value> tree;
};

// Python holds a Device through this.
struct DeviceHandle {
  std::shared_ptr<Device> device;
};

inline void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): Python has only the number
}

// Tensors in the result keep the whole of `tree` alive.
Value to_value(nb::handle tree);
nb::object to_python(const Value& value);

inline TensorView to_view(nb::handle view) { return to_value(view).as<TensorView>(); }

void bind_tree(nb::module_& module);

}  // namespace ckpt::python
