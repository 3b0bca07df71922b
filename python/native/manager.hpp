#pragma once

#include "bridge.hpp"

// The Manager for Python.
namespace ckpt::python {

void bind_manager(nb::module_& module);

}  // namespace ckpt::python
