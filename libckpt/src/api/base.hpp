#pragma once

// The clock and the scope guard of the core.

#include "base/clock.hpp"
#include "base/scope_exit.hpp"
