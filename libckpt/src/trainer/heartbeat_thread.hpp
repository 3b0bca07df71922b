#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/scope_exit.hpp"
#include "store/heartbeat.hpp"

namespace ckpt::internal {

// Keeps this rank's heartbeat in the store. Rank 0 always has one, and the others only if `ckpt run` asks.
//
// Invariant: the training thread only stores numbers here. All I/O is on another thread, which never calls
// the trainer's code and only logs a fault, so it goes on while the trainer hangs.
class HeartbeatThread {
 public:
  struct Hooks {
    std::function<bool()> is_saving;
    std::function<void(const std::string& token)> after_beat;
  };

  // With `seconds` of 0 there is no heartbeat.
  HeartbeatThread(const Context& context, int rank, double seconds, Hooks hooks);
  HeartbeatThread(const HeartbeatThread&) = delete;
  HeartbeatThread& operator=(const HeartbeatThread&) = delete;
  ~HeartbeatThread();

  void note_step(std::int64_t step, bool has_saved) {
    step_.store(step, std::memory_order_relaxed);
    has_stepped_.store(true, std::memory_order_relaxed);
    if (has_saved) ++saves_;
  }

  void note_resume(std::int64_t step) {
    step_ = step;
    has_stepped_ = false;
  }

  // The trainer resumes, or waits for the mirror, until the result is destroyed. Only then do transfers count
  // as its work: a long upload in the background must not hide a hang.
  auto waiting() {
    ++waits_;
    return ScopeExit([this] { --waits_; });
  }

 private:
  void beat();
  void run(const std::stop_token& stop, double seconds);

  const Context& context_;
  Hooks hooks_;
  std::atomic<std::int64_t> step_ = 0;
  std::atomic<bool> has_stepped_ = false;
  std::atomic<std::int64_t> saves_ = 0;
  std::atomic<int> waits_ = 0;

  // These belong to the thread.
  Heartbeat last_;
  std::int64_t own_work_ = 0;
  std::int64_t mirror_work_ = 0;
  double last_progress_ = 0;
  bool has_failed_ = false;

  std::jthread thread_;
};

}  // namespace ckpt::internal
