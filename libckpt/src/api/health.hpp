#pragma once

// The limits of `ckpt health --check`, and the signal handlers that the command and the package install.

#include "health/limits.hpp"
#include "health/signal_watch.hpp"
