#pragma once

// The limits of `ckpt health --check`, the words of out-of-memory errors, and the signal handlers that the
// command and the package install.

#include "health/limits.hpp"
#include "health/out_of_memory.hpp"
#include "health/signal_watch.hpp"
