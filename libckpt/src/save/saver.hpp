#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <set>

#include "ckpt/manager.hpp"
#include "pipeline/snapshot_writer.hpp"
#include "ranks/team.hpp"
#include "save/publisher.hpp"
#include "save/sharing.hpp"

namespace ckpt::internal {

struct SaveRequest {
  Metadata metadata;              // The Saver decides its `finite`, and whether a minor becomes a major.
  bool durable = false;           // The call returns only once the checkpoint is on disk.
  bool low_memory = false;        // The host is short of memory, so the save uses as little as it can.
  std::uint64_t spare_bytes = 0;  // Staging may allocate this much more.
  // Asked after the data is written. It returns why the values may be wrong, or an empty string.
  std::function<std::string()> suspect{};

  // If `watch` is set, steady tensors are copied during the next step. It is called after the capture, and
  // returns a function that names a tensor that has changed since.
  using FindChanged = std::function<std::optional<std::string>()>;
  std::function<FindChanged()> watch{};
};

// The one path by which a state becomes a checkpoint. It stages the state, and writes it in the background
// where it can. All ranks save together, unless the metadata says `first_rank_only`.
//
// Invariant: at most one save is under way, and it is either being copied or being written. Only the training
// thread calls these methods, and it calls wait() before each save().
class Saver {
 public:
  Saver(const Context& context, const Options& options, Team& team);

  // Returns once the state may be changed again.
  void save(const std::function<Map()>& capture, SaveRequest request);

  // Makes the folder for a save whose data the caller writes itself, and then commits through publisher().
  Manifest begin(Metadata metadata);

  // Ends an overlapped copy, if there is one, and starts its write. With a `fault`, that save fails instead.
  void finish_copy(std::string_view fault = {});
  bool is_copying() const { return late_.has_value(); }

  // Waits for the save under way, and throws its failure once.
  void wait();
  // Waits without throwing. A failure was logged when it happened.
  void drain() noexcept;

  // Only the leader reads the policy, so several ranks go by the value that they last agreed on.
  std::int64_t major_every() const {
    return team_.is_alone() ? publisher_.major_every() : agreed_major_every_;
  }
  void set_agreed_major_every(std::int64_t steps) { agreed_major_every_ = steps; }

  Publisher& publisher() { return publisher_; }
  void release_staging() { snapshot_writer_.staging.release(); }
  double save_seconds() const { return save_seconds_; }  // How long the last write took.

 private:
  struct Job {
    SaveRequest request;
    std::optional<Round> round{};  // Set if other ranks take part.
    std::unique_ptr<Snapshot> snapshot{};
    Map samples{};
  };

  struct LateJob {
    std::shared_ptr<Job> job;
    SaveRequest::FindChanged find_changed;
    std::unique_ptr<LateCopy> copy;
  };

  std::unique_ptr<LateCopy> try_to_stage(Snapshot& snapshot, const SaveRequest& request);
  void withdraw(const Job& job) noexcept;
  void start_write(const std::shared_ptr<Job>& job);
  void write(const Job& job);
  std::string commit(const Job& job);

  const Context& context_;
  const Options& options_;
  Team& team_;
  Publisher publisher_;
  std::int64_t agreed_major_every_ = 0;
  std::uint64_t joint_saves_ = 0;
  std::atomic<double> save_seconds_ = 0;

  // These three belong to the save under way, on whichever thread it runs.
  SnapshotWriter snapshot_writer_;
  Sharing sharing_;
  std::set<std::string> differing_parts_;

  std::optional<LateJob> late_;
  std::future<void> under_way_;
};

}  // namespace ckpt::internal
