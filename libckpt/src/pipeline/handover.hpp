#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace ckpt::internal {

// Lets a background thread run tasks on the thread that created this object. The thread that writes a
// checkpoint needs this, because only the training thread may call a Device.
//
// Invariant: the creating thread stays in serve() until the other thread has called end(), and no run()
// follows that.
class Handover {
 public:
  // Returns once `task` has run, and throws what it threw. The creating thread may call it too.
  void run(const std::function<void()>& task);
  void end();

  void serve();

 private:
  std::thread::id creator_ = std::this_thread::get_id();
  std::mutex mutex_;  // Guards the fields below.
  std::condition_variable changed_;
  std::packaged_task<void()> task_;
  bool has_ended_ = false;
};

}  // namespace ckpt::internal
