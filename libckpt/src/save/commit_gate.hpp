#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "pipeline/late_copy.hpp"

namespace ckpt::internal {

// Holds back the commit of an overlapped save until its copy has been checked. The data may be written before
// that.
//
// Invariant: the check is made once, after the copy has ended, and the trainer's check() does not return
// before it is complete. So a trainer that waits for check() never changes a tensor that is still being read.
class CommitGate {
 public:
  CommitGate(std::unique_ptr<LateCopy> copy, ChangeWatch watch)
      : copy_(std::move(copy)), watch_(std::move(watch)) {}

  // For the training thread. It waits for the copy, and checks that no tensor has changed. With a `fault`,
  // the save fails in any case. Returns false if that comes too late, because wait_for_check() has let it
  // pass.
  bool check(std::string_view fault = {});
  // Like check(), for a trainer that has not called before_update(). It compares all that it can, and returns
  // whether the save may be committed.
  bool check_all_bytes();

  // For the thread that writes. wait_for_check() throws if the check has failed, and wait_for_copy() may too.
  // While they wait for the trainer, they ask `is_overdue` now and then, and make the check themselves once
  // it says yes. They never do if that would call a Device or a user's Stateful, which expect the training
  // thread.
  void wait_for_copy(const std::function<bool()>& is_overdue);
  void wait_for_check(const std::function<bool()>& is_overdue);

 private:
  void check_once(LateCopy::Compare compare);

  std::unique_ptr<LateCopy> copy_;

  std::mutex mutex_;  // Guards the fields below.
  std::condition_variable checked_;
  ChangeWatch watch_;
  bool is_checked_ = false;
  bool has_passed_ = false;
  std::exception_ptr failure_;
};

}  // namespace ckpt::internal
