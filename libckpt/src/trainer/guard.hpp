#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/context.hpp"
#include "health/memory_watch.hpp"
#include "health/monitor.hpp"
#include "health/signal_watch.hpp"
#include "ranks/step_vote.hpp"
#include "state/tracked.hpp"
#include "trainer/side_faults.hpp"

namespace ckpt::internal {

// The GPUs that hold tracked tensors, by NVML's index.
struct WatchedGpus {
  std::shared_ptr<const GpuProbe> probe;
  std::vector<int> indices;
};

// Watches memory, GPU health and signals, and says when they call for a snapshot or a stop.
//
// Invariant: an alarm or a signal stays pending until note_saved() says that its snapshot is on disk. A
// probe that fails is passed over.
class Guard {
 public:
  // Signals are caught from here on, and one that never leads to a stop is raised again at the end.
  // `system_root` is put in front of /proc and /sys.
  Guard(const Context& context, const HealthOptions& options, Tracked& tracked, SideFaults& faults,
        const Path& system_root);

  // The monitor's thread calls `check_store`, so it must be stopped before what that refers to is destroyed.
  void start_monitor(std::function<bool()> check_store);
  void stop_monitor() { monitor_.reset(); }

  // Starts to watch any new device among those that `tracked` has last seen.
  void watch_devices();
  // The same, after asking the tracked state where it is. That is slow, so it is done once after each call of
  // expect_new_devices().
  void find_devices();
  void expect_new_devices() { knows_devices_ = false; }
  const WatchedGpus& gpus() const { return gpus_; }

  // Called after each step. `may_grow` says that a larger micro-batch is both wanted and allowed.
  Proposal check(const Moment& now, bool may_grow);
  bool agrees_to_grow(const Moment& now) { return memory_.growth().agrees_to_grow(now); }
  void note_saved(const Proposal& granted);
  void note_resume(std::int64_t step);

  // Describes a signal that has led to no stop, and will end the process. The text is empty if there is none.
  std::string unanswered_signal() const;

  // If the host's free memory is unknown, there is no room.
  StagingRoom staging_room();
  // Empties the allocators' caches, and forgets their peaks.
  void relieve(After after);

  // How long training should pause after this step, so that a GPU can cool.
  double pause_seconds() const { return monitor_ ? monitor_->pause_seconds() : 0; }

  // Returns SaveRequest::suspect. The monitor must outlive the save.
  std::function<std::string()> suspect();

  MemoryWatch& memory() { return memory_; }

 private:
  struct PendingAlarm {
    std::string reason;
    std::int64_t raised_at;
    std::int64_t retry_at;
  };

  std::optional<MemoryAlarm> check_memory(const Moment& now);

  const Context& context_;
  const HealthOptions& options_;
  Tracked& tracked_;
  SideFaults& faults_;
  SignalWatch signals_;
  MemoryWatch memory_;
  std::optional<Monitor> monitor_;  // Absent if the guard is switched off.
  WatchedGpus gpus_;
  bool knows_devices_ = false;
  std::optional<PendingAlarm> pending_alarm_;
  std::string pending_stop_;
};

}  // namespace ckpt::internal
