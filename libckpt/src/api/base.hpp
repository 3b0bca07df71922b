#pragma once

// Gives the command and the Python extension the core's clock and scope guard.

#include "base/clock.hpp"
#include "base/scope_exit.hpp"
