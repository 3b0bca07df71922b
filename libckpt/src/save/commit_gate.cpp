#include "save/commit_gate.hpp"

#include <chrono>
#include <string>
#include <utility>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::milliseconds overdue_interval{50};

}  // namespace

// A failure is kept for the writing thread, so that it can't interrupt an optimizer's step.
void CommitGate::check_once(LateCopy::Compare compare) {
  if (std::exchange(is_checked_, true)) return;
  // This function keeps the tensors' memory alive, so it is dropped only after the copy.
  const auto find_changed = std::exchange(watch_.find_changed, nullptr);
  try {
    const auto compared = copy_->finish(compare);
    if (const auto changed = compared ? compared : find_changed())
      fail(ErrorCode::invalid_state,
           "{} changed before before_update() was called; with the option overlap, call it before anything "
           "changes the weights or the optimizer's state",
           *changed);
  } catch (...) {
    failure_ = std::current_exception();
  }
  checked_.notify_all();
}

bool CommitGate::check(std::string_view fault) {
  const std::scoped_lock guard(mutex_);
  check_once(LateCopy::Compare::samples);
  if (fault.empty()) return true;
  failure_ = std::make_exception_ptr(Error(ErrorCode::invalid_state, std::string(fault)));
  return !has_passed_;
}

bool CommitGate::check_all_bytes() {
  const std::scoped_lock guard(mutex_);
  check_once(LateCopy::Compare::all_bytes);
  return !failure_;
}

// The only way to wait for a device is to wait for all of its work, the trainer's included. So the end of a
// copy from a device is known only with the check.
void CommitGate::wait_for_copy(const std::function<bool()>& is_overdue) {
  if (copy_->uses_devices()) return wait_for_check(is_overdue);
  copy_->wait_for_host();
}

void CommitGate::wait_for_check(const std::function<bool()>& is_overdue) {
  std::unique_lock guard(mutex_);
  if (copy_->uses_devices() || !watch_.is_thread_safe) checked_.wait(guard, [this] { return is_checked_; });
  while (!checked_.wait_for(guard, overdue_interval, [this] { return is_checked_; })) {
    guard.unlock();
    const bool is_due = is_overdue();
    guard.lock();
    // The trainer has not called before_update(), so this check compares all that it can.
    if (is_due) check_once(LateCopy::Compare::all_bytes);
  }
  if (failure_) std::rethrow_exception(failure_);
  has_passed_ = true;
}

}  // namespace ckpt::internal
