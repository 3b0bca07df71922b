#pragma once

#include "bridge.hpp"

// Saves without a Manager, for `ckpt.save` and the Distributed Checkpoint writer.
namespace ckpt::python {

void bind_single_saves(nb::module_& module);

}  // namespace ckpt::python
