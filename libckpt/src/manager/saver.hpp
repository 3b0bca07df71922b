#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>

#include "ckpt/manager.hpp"
#include "pipeline/snapshot_writer.hpp"
#include "ranks/team.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {

struct SaveRequest {
  Metadata metadata;
  bool durable = false;           // on return
  bool frugal = false;            // the host is short of memory
  std::uint64_t spare_bytes = 0;  // what staging may still allocate
  std::function<std::string()> suspect{};
  Team* team = nullptr;  // for a save by all ranks
  Meeting meeting{};
};

// Takes snapshots to disk, one at a time, in the background where it can.
class Saver {
 public:
  // Of several ranks, only the leader opens the store.
  Saver(const Context& context, const Options& options, bool leads = true);

  // Returns once the state may be changed again. The caller has waited for the save before.
  void save(const std::function<Map()>& capture, const Value& config, const SaveRequest& request);

  // Throws what the save under way threw, once.
  void wait();

  // Only waits. A failure was logged when it happened.
  void drain() const noexcept;

  // For the leader's training thread, with exclusive use of the store.
  template <typename Action>
  auto with_writer(Action action) {
    const std::scoped_lock guard(mutex_);
    const std::shared_ptr<void> afterwards(nullptr, [this](void*) { note_policy(); });
    return action(*writer_);
  }

  // For any thread: takes up a changed policy, and says whether the next checkpoint may not fit.
  bool check_store();

  void release_staging() { snapshot_writer_.staging.release(); }
  std::int64_t major_every() const { return major_every_; }
  double save_seconds() const { return save_seconds_; }

 private:
  void try_to_stage(Snapshot& snapshot, const SaveRequest& request);
  void write(Snapshot& snapshot, const Map& samples, const SaveRequest& request);
  std::string commit(Snapshot& snapshot, const Map& samples, const SaveRequest& request);
  bool check_disk();
  void note_policy() { major_every_ = writer_->policy().major_every.value_or(0); }

  const Context& context_;
  const Options& options_;
  SnapshotWriter snapshot_writer_;
  std::atomic<std::int64_t> major_every_ = 0;
  std::atomic<double> save_seconds_ = 0;

  std::uint64_t joint_saves_ = 0;

  std::mutex mutex_;  // guards the four below
  std::optional<StoreWriter> writer_;
  std::set<std::string> differing_parts_;
  std::uint64_t expected_bytes_ = 0;
  bool disk_low_ = false;

  std::future<void> under_way_;
};

}  // namespace ckpt::internal
