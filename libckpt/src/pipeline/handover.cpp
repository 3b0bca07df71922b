#include "pipeline/handover.hpp"

#include <utility>

namespace ckpt::internal {

void Handover::run(const std::function<void()>& task) {
  if (std::this_thread::get_id() == creator_) return task();
  std::unique_lock guard(mutex_);
  task_ = std::packaged_task<void()>(task);
  std::future<void> done = task_.get_future();
  changed_.notify_one();
  guard.unlock();
  done.get();
}

void Handover::end() {
  const std::scoped_lock guard(mutex_);
  has_ended_ = true;
  changed_.notify_one();
}

void Handover::serve() {
  while (true) {
    std::unique_lock guard(mutex_);
    changed_.wait(guard, [this] { return task_.valid() || has_ended_; });
    if (!task_.valid()) return;
    std::packaged_task<void()> task = std::move(task_);
    guard.unlock();
    task();
  }
}

}  // namespace ckpt::internal
