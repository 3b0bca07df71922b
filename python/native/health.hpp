#pragma once

#include "bridge.hpp"
#include "ckpt/health.hpp"

// Health readings, health settings and signal handlers for Python.
namespace ckpt::python {

// Throws ErrorCode::invalid_argument for an unknown setting, or for a value of the wrong type.
HealthOptions to_health_options(const nb::dict& settings);

void bind_health(nb::module_& module);

}  // namespace ckpt::python
