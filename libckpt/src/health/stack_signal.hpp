#pragma once

#include <csignal>

namespace ckpt::internal {

// Under `ckpt run --stall-timeout`, the Python package prints its stack at this signal. It is a real-time
// signal, because trainers and launchers have their own uses for the others.
inline int stack_signal() { return SIGRTMIN + 5; }

}  // namespace ckpt::internal
