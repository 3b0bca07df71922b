#pragma once

// The limits of `ckpt health --check`, the words of out-of-memory errors, the signal handlers that the
// command and the package install, and the signs of life that `ckpt run` looks for.

#include "base/names.hpp"
#include "base/work.hpp"
#include "health/limits.hpp"
#include "health/out_of_memory.hpp"
#include "health/signal_watch.hpp"
#include "health/stack_signal.hpp"
