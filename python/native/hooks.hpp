#pragma once

#include <memory>

#include "bridge.hpp"

// Implements the core's interfaces by passing each call on to a Python object with the same methods.
namespace ckpt::python {

std::shared_ptr<Stateful> stateful_of(nb::object hooks);
std::shared_ptr<Runtime> runtime_of(nb::object hooks);
std::shared_ptr<Ranks> ranks_of(nb::object hooks);

void bind_hooks(nb::module_& module);

}  // namespace ckpt::python
