#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>

#include "ckpt/manager.hpp"
#include "pipeline/snapshot_writer.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {

struct SaveRequest {
  Metadata metadata;
  bool durable = false;           // on return
  bool frugal = false;            // the host is short of memory
  std::uint64_t spare_bytes = 0;  // what staging may still allocate
  std::function<std::string()> suspect{};
};

// Takes snapshots to disk, one at a time, in the background where it can.
class Saver {
 public:
  Saver(const Context& context, const Options& options);

  // Returns once the state may be changed again. The caller has waited for the save before.
  void save(const Map& state, const Value& config, const SaveRequest& request);

  // Throws what the save under way threw, once.
  void wait();

  // Only waits. A failure was logged when it happened.
  void drain() const noexcept;

  // For the training thread, with exclusive use of the store.
  template <typename Action>
  auto with_writer(Action action) {
    const std::scoped_lock guard(mutex_);
    const std::shared_ptr<void> afterwards(nullptr, [this](void*) { note_policy(); });
    return action(writer_);
  }

  // For any thread: takes up a changed policy, and says whether the next checkpoint may not fit.
  bool check_store();

  void release_staging() { snapshot_writer_.staging.release(); }
  std::int64_t major_every() const { return major_every_; }
  double save_seconds() const { return save_seconds_; }

 private:
  bool try_to_stage(Snapshot& snapshot, const SaveRequest& request);
  void write(Snapshot& snapshot, const SaveRequest& request);
  bool check_disk();
  void note_policy() { major_every_ = writer_.policy().major_every.value_or(0); }

  const Context& context_;
  const Options& options_;
  SnapshotWriter snapshot_writer_;
  std::atomic<std::int64_t> major_every_ = 0;
  std::atomic<double> save_seconds_ = 0;

  std::mutex mutex_;  // guards the three below
  StoreWriter writer_;
  std::uint64_t expected_bytes_ = 0;
  bool disk_low_ = false;

  std::future<void> under_way_;
};

}  // namespace ckpt::internal
