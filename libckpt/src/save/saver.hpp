#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <set>

#include "ckpt/manager.hpp"
#include "pipeline/snapshot_writer.hpp"
#include "ranks/team.hpp"
#include "save/commit_gate.hpp"
#include "save/joint_save.hpp"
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
  // The commit waits for this, because a resume needs the losses before its checkpoint to see a spike.
  std::shared_future<void> steps_logged{};

  // If `watch` is set, steady tensors are copied during the next step. It is called after the capture. If it
  // returns no function, they are copied at once after all.
  std::function<ChangeWatch()> watch{};

  // A save that rank 0 begins without knowing whether the others will come (see ranks/save_offer.hpp). On
  // rank 0 it is never durable on return.
  struct Offer {
    Round round;
    std::function<bool()> wait_until_taken{};  // Only on rank 0. If it returns false, the save is dropped.
  };
  std::optional<Offer> offer{};
};

// The one path by which a state becomes a checkpoint. It stages as much of the state as there is room for,
// and writes that in the background. All ranks save together, unless the metadata says `first_rank_only`.
//
// Invariant: at most one save is under way. Only the training thread calls these methods, and it calls wait()
// before each save().
class Saver {
 public:
  Saver(const Context& context, const Options& options, Team& team, WriterKind kind = WriterKind::trainer);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();

  // Returns once the state may be changed again.
  void save(const std::function<Map()>& capture, SaveRequest request);

  // Warns once of each value that the state lacks because it can't be stored. Every save does so too.
  void warn_of_missing(const Map& state);

  // Makes the folder for a save whose data the caller writes itself, and then commits through publisher().
  Manifest begin(Metadata metadata);

  // These two end an overlapped copy, if there is one, and so decide whether it may be committed.
  // note_later_step() says that the trainer has finished a later step, so a copy that is still open then
  // fails.
  void finish_copy();
  void note_later_step();
  // Like finish_copy(), after a step that has not called before_update(). It returns the save's metadata if a
  // tensor has changed, or may have on another rank.
  std::optional<Metadata> finish_copy_unannounced();
  void note_before_update() { calls_before_update_ = true; }
  bool is_copying() const { return is_copying_; }

  // Whether the commit may still depend on before_update() on other ranks. Those may be in a collective,
  // where they wait for this rank's next step.
  bool needs_other_trainers() const;

  // On rank 0, while a save is under way. Runs `action` once that save has ended, before the prune that
  // follows.
  void after_save(std::function<void(StoreWriter& writer, bool is_committed)> action);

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
  Mirroring* mirroring() const { return mirroring_.get(); }  // Null if the run has no mirror.
  // Returns the staging memory while it may still be prepared, which is until the first save, and else null.
  Staging* unused_staging() { return options_.async && !has_saved_ ? &snapshot_writer_.staging : nullptr; }
  void release_staging() { snapshot_writer_.staging.release(); }
  double save_seconds() const { return save_seconds_; }  // How long the last write took.

 private:
  struct Job {
    SaveRequest request;
    std::optional<Round> round{};  // Set if other ranks take part.
    std::vector<std::string> earlier_keys{};
    std::unique_ptr<Snapshot> snapshot{};
    Map samples{};

    // These are for an overlapped copy. The gate refers to the snapshot.
    std::unique_ptr<CommitGate> gate{};
    bool may_check_alone = false;  // The writing thread may stand in for a trainer that is held up.
    std::atomic<bool> is_copy_finished = false;

    // Set if only a part of the snapshot is staged. The trainer waits in it until the rest has been read.
    std::unique_ptr<Handover> trainer{};

    // These are set if rank 0 has written its data before the other ranks took its offer.
    std::optional<Manifest> begun{};
    Written written{};

    double waited_seconds = 0;  // The time at the gate, which does not count as writing.
    std::atomic<bool> is_committed = false;
  };

  void plan_round(Job& job);
  void stage(Job& job);
  void stage_part(Job& job);
  void write_ahead(Job& job);
  void withdraw(const Job& job) noexcept;
  void start_write(const std::shared_ptr<Job>& job);
  bool wait_until_taken(const Job& job);
  void write(Job& job);
  void write_own_data(Job& job, const Path& file, EarlierSave* earlier);
  bool may_link(const Job& job) const;
  std::uint64_t bytes_on_this_disk(const Job& job) const;
  SavedFolder commit_or_make_room(Job& job);
  SavedFolder commit(Job& job);
  void ask_for_checks(const Job& job) noexcept;

  const Context& context_;
  const Options& options_;
  Team& team_;
  // Declared before the publisher, so that a mirror that is refused leaves no directory.
  std::unique_ptr<Mirroring> mirroring_;
  Publisher publisher_;
  std::int64_t agreed_major_every_ = 0;
  std::uint64_t joint_saves_ = 0;
  std::set<std::string> missing_paths_;  // Those that have been warned of.
  std::atomic<double> save_seconds_ = 0;

  // These three belong to the save under way, on whichever thread it runs.
  SnapshotWriter snapshot_writer_;
  Sharing sharing_;
  std::set<std::string> differing_parts_;

  std::shared_ptr<Job> job_;  // The last save that went to the background.
  bool has_saved_ = false;
  bool is_copying_ = false;
  bool is_at_saved_step_ = false;
  bool calls_before_update_ = false;  // The trainer has been seen to call it, and not to leave it out since.
  std::vector<std::string> gate_keys_;  // The messages of the last overlapped save, for the next to erase.
  std::future<void> under_way_;
};

}  // namespace ckpt::internal
