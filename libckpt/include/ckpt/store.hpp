#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/metadata.hpp"
#include "ckpt/retention.hpp"
#include "ckpt/value.hpp"

namespace ckpt {

namespace internal {
struct Access;
class Backend;
class Contents;
struct Context;
}  // namespace internal

enum class Status {
  ok,          // committed, with every file at its recorded size and no damage on record
  damaged,     // a bad checksum, or a short or missing file
  incomplete,  // there is no manifest: it is being written, or its writer died
  unreadable,  // an I/O or permission error, or a newer format; it may well be intact
};
std::string_view name_of(Status status);

// Describes one checkpoint of a store.
struct CheckpointInfo {
  std::string id{};  // the name of its folder
  std::filesystem::path path{};
  std::int64_t step = 0;
  std::optional<Metadata> metadata{};  // absent if the manifest is missing or can't be read
  std::string parent{};                // the id of the checkpoint that the run continued from
  std::uint64_t bytes = 0;             // the size on disk

  // Store::list() sets this to the part of `bytes` that is shared, through hard links, with checkpoints
  // earlier in the list.
  std::uint64_t shared_bytes = 0;

  std::uint64_t tensor_bytes = 0;  // the size of the tensors before compression
  Status status = Status::ok;
  std::string problem{};  // what is wrong, if the status is not ok

  // True if the checkpoint is on the live line: the history that a resume continues. A rollback takes
  // checkpoints off that line.
  bool live = false;

  bool pinned = false;

  // True if the folder was copied in from elsewhere. Such a checkpoint can be loaded by its id, but it is
  // never "latest" and is never pruned.
  bool copied_in = false;

  // This field and the next two matter only for the checkpoints of other tools.
  std::string format = "libckpt";

  // The pattern of its file name, such as "epoch{epoch}.pt". Each series is pruned and rolled back
  // separately.
  std::string series{};

  std::vector<std::string> unknown{};  // which of step, epoch, batch_index and samples are not recorded

  // True if the run's mirror held the whole checkpoint when this directory last heard from it.
  bool mirrored = false;

  // Store::list() sets this on the checkpoint that "best" names. In a run that has live checkpoints only in
  // its mirror it sets it on none, because it does not contact the mirror.
  bool best = false;
};

// Statistics of a tensor. `min`, `max` and `mean` cover its finite numbers, and are empty if it has none. A
// complex element counts as two numbers.
struct TensorStats {
  std::optional<double> min{};
  std::optional<double> max{};
  std::optional<double> mean{};
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
};

// An open checkpoint. No process deletes the checkpoint while this object lives. Reads verify every checksum,
// and throw ErrorCode::damaged with the name of the tensor. Only one thread at a time may use it.
//
// Another tool's file gets weaker guarantees: that tool can still change or delete it, its tensors have no
// hash, and only Store::verify() checks its CRCs.
class Checkpoint {
 public:
  const CheckpointInfo& info() const;
  const Map& state() const;  // tensors are SavedTensor nodes
  const Value& config() const;

  // Returns a copy of `saved`, which is state() or any part of it, with its tensors read into new host
  // memory.
  Value load(const Value& saved) const;

  // These read tensors into memory that the caller provides. The second runs its reads in parallel.
  void read_into(const SavedTensor& saved, const TensorView& target) const;
  void read_into(const std::vector<std::pair<SavedTensor, TensorView>>& reads) const;

  // Returns nullopt for packed types, which do not hold one number per element.
  std::optional<TensorStats> stats(const SavedTensor& saved) const;

 private:
  friend class internal::Contents;
  explicit Checkpoint(std::shared_ptr<internal::Contents> open) : open_(std::move(open)) {}

  std::shared_ptr<internal::Contents> open_;
};

struct PruneOptions {
  Retention overrides{};  // settings that override the stored policy for this call
  bool dry_run = false;
};

struct PruneDecision {
  CheckpointInfo checkpoint{};
  bool keep = true;
  std::string reason{};
};

struct PruneReport {
  std::vector<PruneDecision> decisions{};  // oldest first
  std::uint64_t freed_bytes = 0;           // a file counts only when its last hard link is deleted
  std::vector<std::string> warnings{};     // such as a budget that can't be met, or a metric never recorded
  std::vector<std::string> errors{};       // what could not be read or deleted
};

struct RollbackReport {
  CheckpointInfo latest{};
  std::vector<CheckpointInfo> abandoned{};  // taken off the live line
  std::vector<CheckpointInfo> revived{};    // put back on the live line
  std::string reason{};                     // why this checkpoint was chosen, if the caller did not name it
};

struct RunStatus {
  bool finished = false;  // the last trainer called close(), and was not preempted

  // The time of the newest live checkpoint whose status is ok. If there is none, the time when the trainer
  // started.
  std::optional<Timestamp> last_progress{};
};

// `crashed` is an end by an exception or a kill, and `stopped` one that was asked for. `diverged` comes
// before all others: the loss has stayed up since a spike, or the newest checkpoint is not finite.
enum class RunState { running, stalled, finished, stopped, crashed, diverged };
std::string_view name_of(RunState state);

// How a run is doing. This is one row of `ckpt status`.
struct RunSummary {
  std::filesystem::path path{};
  RunState state = RunState::stopped;
  std::string detail{};  // why it is in that state, if there is more to say

  // These two are from the last step of a trainer that is running, and otherwise from the newest checkpoint.
  std::optional<std::int64_t> step{};
  std::optional<double> loss{};

  std::optional<Timestamp> last_checkpoint{};
  std::uint64_t bytes = 0;           // the size of all its checkpoints on disk
  std::uint64_t prunable_bytes = 0;  // what a prune would free

  std::string mirror{};                // the mirror's address, or empty
  std::int64_t mirror_waiting = 0;     // the checkpoints that have yet to arrive there
  std::chrono::seconds mirror_lag{0};  // the age of the oldest of them

  // Such as a damaged checkpoint, a bad ckpt.toml, or a mirror that is further behind than the stall timeout.
  std::vector<std::string> problems{};
  bool needs_attention = false;  // It has a problem, or has stalled, crashed or diverged.
};

struct FollowOptions {
  // Checkpoints up to this step are passed over. If it is not set, following begins with the latest one.
  std::optional<std::int64_t> after{};

  // How long to wait for a new trainer after one has stopped or crashed. Under `ckpt run`, a restart is
  // waited for in any case.
  double wait_seconds = 0;
};

// A Store gives access to a run's directory for everything but training: listing, reading, verifying, pruning
// and rolling back. Any number of threads and processes may use a store at once, alongside one Manager. A
// `ref` names a checkpoint: it is a step, an id, "latest" or "best".
class Store {
 public:
  // Opens the run in `path`. `path` may also be a checkpoint's folder or a file in it, and "latest" then
  // means that checkpoint. Throws ErrorCode::not_found for a directory that holds only unrelated files.
  //
  // `path` may be another tool's file or run, too; see docs/other-tools.md. If the names of that tool's files
  // are not recognized, pass a `pattern` such as "ckpt_{step}.pth".
  explicit Store(const std::filesystem::path& path, Logger log = {}, const std::string& pattern = "");

  const std::filesystem::path& directory() const;

  // Returns the checkpoints of the live line, or with `all` every checkpoint folder, oldest first. It reads
  // no tensor data.
  std::vector<CheckpointInfo> list(bool all = false) const;

  CheckpointInfo find(std::string_view ref) const;
  Checkpoint open(std::string_view ref = "latest") const;
  RunStatus status() const;

  // Says how the run is doing, without a lock and without contacting its mirror. A trainer has stalled if its
  // heartbeat has shown no progress for `stall_timeout`, by default 30 minutes.
  RunSummary summary(std::optional<std::chrono::seconds> stall_timeout = {}) const;

  // Returns the runs at or below `root`, sorted. A folder that can't be read causes a warning.
  static std::vector<std::filesystem::path> find_runs(const std::filesystem::path& root, Logger log = {});

  // Calls `visit` with each new checkpoint, oldest first, until the run has ended or `visit` returns false. A
  // warning names those that were pruned before their turn.
  void follow(const std::function<bool(const Checkpoint&)>& visit, const FollowOptions& options = {}) const;

  // Starts a new run in `directory`, which resumes from `ref` just as this one would. It verifies the
  // checkpoint, shares its files through hard links where it can, and returns the new run's copy.
  CheckpointInfo fork(std::string_view ref, const std::filesystem::path& directory) const;

  // Reads and checks every byte of one checkpoint, or of all if there is no `ref`. Damage is recorded in the
  // store, so that retention never relies on a damaged checkpoint, and the record is cleared for one that has
  // been repaired. If `ref` is damaged, the result also lists, after it, the checkpoints that share a bad
  // file with it.
  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref = std::nullopt);

  PruneReport prune(const PruneOptions& options = {});

  // rollback() verifies the checkpoint `ref` and takes all later ones off the live line, so that the run
  // resumes from `ref`. rollback_before_spike() goes to the last good checkpoint before the newest loss
  // spike. undo_rollback() takes the last rollback back. None of them deletes anything, and all throw
  // ErrorCode::busy while a trainer is running.
  RollbackReport rollback(std::string_view ref, bool dry_run = false);
  RollbackReport rollback_before_spike(bool dry_run = false);
  RollbackReport undo_rollback(bool dry_run = false);

  Retention policy() const;

  // Stores each setting that has a value in `changes`, and removes the settings named in `unset`. Comments in
  // ckpt.toml are preserved.
  Retention set_policy(const Retention& changes, const std::vector<std::string>& unset = {});

  // A pinned checkpoint is never pruned.
  CheckpointInfo pin(std::string_view ref);
  CheckpointInfo unpin(std::string_view ref);

  // Attaches metrics to a checkpoint that is already saved, such as the results of a later evaluation.
  CheckpointInfo record(std::string_view ref, const Metrics& metrics);

 private:
  friend struct internal::Access;
  explicit Store(internal::Context context, const std::string& pattern = "");

  std::shared_ptr<const internal::Backend> backend_;
};

}  // namespace ckpt
