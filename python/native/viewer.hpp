#pragma once

#include "bridge.hpp"

namespace ckpt::python {

void bind_viewer(nb::module_& module);

}  // namespace ckpt::python
