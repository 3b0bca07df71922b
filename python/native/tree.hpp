#pragma once

#include "bridge.hpp"

// Between Value and a plain tree: None, bool, int, float, str, bytes, list, tuple, dict, Tagged, TensorView
// and SavedTensor. The package turns all other types into these.
namespace ckpt::python {

// Tensors in the result keep the whole of `tree` alive.
Value to_value(nb::handle tree);
nb::object to_python(const Value& value);

inline TensorView to_view(nb::handle view) { return to_value(view).as<TensorView>(); }

}  // namespace ckpt::python
