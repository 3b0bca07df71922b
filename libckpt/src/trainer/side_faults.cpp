#include "trainer/side_faults.hpp"

#include <atomic>

namespace ckpt::internal {
namespace {

std::atomic<SideFaults::IsInterrupt> interrupt_test = nullptr;

}  // namespace

void SideFaults::throw_interrupts(IsInterrupt test) { interrupt_test = test; }

bool SideFaults::is_interrupt(const std::exception& error) {
  const IsInterrupt test = interrupt_test;
  return test && test(error);
}

void SideFaults::warn_once(std::string_view consequence, std::string_view cause) {
  const std::scoped_lock guard(mutex_);
  if (warned_.emplace(consequence).second) log_.warn("{}: {}", consequence, cause);
}

}  // namespace ckpt::internal
