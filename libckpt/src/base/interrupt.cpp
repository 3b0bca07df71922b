#include "base/interrupt.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

namespace ckpt::internal {
namespace {

std::atomic<void (*)()> interrupt_check = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  if (const auto check = interrupt_check.load(); check && syscall(SYS_gettid) == getpid()) check();
}

}  // namespace ckpt::internal
