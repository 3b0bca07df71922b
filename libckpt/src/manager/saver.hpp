#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>

#include "ckpt/manager.hpp"
#include "manager/sharing.hpp"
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

  // If set, steady tensors are copied late, and this starts to watch them.
  using Changed = std::function<std::optional<std::string>()>;
  std::function<Changed()> watch{};
};

// Takes snapshots to disk, one at a time, in the background where it can.
class Saver {
 public:
  // Of several ranks, only the leader opens the store.
  Saver(const Context& context, const Options& options, bool leads = true);

  // Returns once the state may be changed again. The caller has waited for the save before.
  void save(const std::function<Map()>& capture, const Value& config, const SaveRequest& request);

  // Ends a late copy, if there is one, and starts its write. With a `fault`, that save fails instead.
  void finish_copy(std::string_view fault = {});
  bool is_copying() const { return late_.has_value(); }

  // Throws what the save under way threw, once.
  void wait();

  // Only waits. A failure was logged when it happened.
  void drain() noexcept;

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
  struct LateSave {
    std::shared_ptr<Snapshot> snapshot;
    Map samples;
    SaveRequest request;
    SaveRequest::Changed changed;
    std::unique_ptr<LateCopy> copy;
  };

  std::unique_ptr<LateCopy> try_to_stage(Snapshot& snapshot, const SaveRequest& request);
  void write_in_background(std::shared_ptr<Snapshot> snapshot, Map samples, SaveRequest request);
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

  std::mutex mutex_;  // guards the five below
  std::optional<StoreWriter> writer_;
  Sharing sharing_;
  std::set<std::string> differing_parts_;
  std::uint64_t expected_bytes_ = 0;
  bool disk_low_ = false;

  std::optional<LateSave> late_;
  std::future<void> under_way_;
};

}  // namespace ckpt::internal
