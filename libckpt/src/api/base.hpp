#pragma once

// Gives the command and the Python extension the core's clock, scope guard and choice of instructions.

#include "base/clock.hpp"
#include "base/scope_exit.hpp"
#include "formats/simd.hpp"
