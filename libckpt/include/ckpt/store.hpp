#pragma once

#include <cstdint>
#include <filesystem>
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
  ok,          // committed, all files at their sizes, no damage on record
  damaged,     // a bad checksum, or a short or missing file
  incomplete,  // no manifest: being written, or left by a writer that died
  unreadable,  // an I/O or permission error, or a newer format; it may well be whole
};
std::string_view name_of(Status status);

struct CheckpointInfo {
  std::string id{};  // the name of its folder
  std::filesystem::path path{};
  std::int64_t step = 0;
  std::optional<Metadata> metadata{};  // absent without a readable manifest
  std::string parent{};
  std::uint64_t bytes = 0;         // on disk
  std::uint64_t shared_bytes = 0;  // from list(): those of `bytes` that it has in common with earlier rows
  std::uint64_t tensor_bytes = 0;  // before compression
  Status status = Status::ok;
  std::string problem{};
  bool live = false;  // on the line that resume follows
  bool pinned = false;
  bool copied_in = false;  // from elsewhere: it loads by its id, and is never latest and never pruned

  // These three matter for other tools' checkpoints.
  std::string format = "libckpt";
  std::string series{};                // such as "epoch{epoch}.pt"; each is pruned and rolled back by itself
  std::vector<std::string> unknown{};  // which of step, epoch, batch_index and samples are not recorded
};

// Over the finite numbers, of which there may be none. Both parts of a complex element count.
struct TensorStats {
  std::optional<double> min{};
  std::optional<double> max{};
  std::optional<double> mean{};
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
};

// An open checkpoint. No process deletes it while this lives. Reads check every checksum, and throw
// ErrorCode::damaged naming the tensor. Not for two threads at once. Another tool's file is not protected
// from that tool, its tensors have no hash, and only Store::verify checks its CRCs.
class Checkpoint {
 public:
  const CheckpointInfo& info() const;
  const Map& state() const;  // tensors are SavedTensor nodes
  const Value& config() const;

  // A copy of state(), or of any part of it, with its tensors read into new host memory.
  Value load(const Value& saved) const;
  void read_into(const SavedTensor& saved, const TensorView& target) const;
  void read_into(const std::vector<std::pair<SavedTensor, TensorView>>& reads) const;  // in parallel

  // Nothing for packed types, whose bytes are not one number each.
  std::optional<TensorStats> stats(const SavedTensor& saved) const;

 private:
  friend class internal::Contents;
  explicit Checkpoint(std::shared_ptr<internal::Contents> open) : open_(std::move(open)) {}

  std::shared_ptr<internal::Contents> open_;
};

struct PruneOptions {
  Retention overrides{};  // of the stored policy, for this call
  bool dry_run = false;
};

struct PruneDecision {
  CheckpointInfo checkpoint{};
  bool keep = true;
  std::string reason{};
};

struct PruneReport {
  std::vector<PruneDecision> decisions{};  // oldest first
  std::uint64_t freed_bytes = 0;           // a file counts when its last hard link goes
  std::vector<std::string> warnings{};     // a budget that can't be met, a metric that nothing has
  std::vector<std::string> errors{};       // what could not be read or deleted
};

struct RollbackReport {
  CheckpointInfo latest{};
  std::vector<CheckpointInfo> abandoned{};
  std::vector<CheckpointInfo> revived{};
  std::string reason{};  // why it went there, if it chose
};

struct RunStatus {
  bool finished = false;                     // the last trainer called close(), and was not preempted
  std::optional<Timestamp> last_progress{};  // the newest sound live checkpoint, else the trainer's start
};

// A run's directory, for anything but training. Any number of threads and processes may use a store at
// once, beside one Manager. A `ref` is a step, an id, "latest" or "best".
class Store {
 public:
  // `path` may also be a checkpoint's folder, or a file in it; "latest" then means that checkpoint.
  // Throws ErrorCode::not_found for a directory that holds only other things.
  //
  // It may be another tool's file or run, too; see docs/other-tools.md. `pattern`, such as
  // "ckpt_{step}.pth", names that tool's files where they are not recognised.
  explicit Store(const std::filesystem::path& path, Logger log = {}, const std::string& pattern = "");

  const std::filesystem::path& directory() const;

  // Oldest first: the live line, or every folder. Reads no tensor data.
  std::vector<CheckpointInfo> list(bool all = false) const;
  CheckpointInfo find(std::string_view ref) const;
  Checkpoint open(std::string_view ref = "latest") const;
  RunStatus status() const;

  // Reads every byte of one checkpoint, or of all. What it finds goes on record, so that retention
  // counts on no damaged checkpoint; a repaired one is cleared. A damaged `ref` is followed by the others
  // that share a bad file with it.
  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref = std::nullopt);

  PruneReport prune(const PruneOptions& options = {});

  // Verifies the target and takes what follows it off the live line. Deletes nothing. All throw
  // ErrorCode::busy under a running trainer.
  RollbackReport rollback(std::string_view ref, bool dry_run = false);
  RollbackReport rollback_before_spike(bool dry_run = false);  // the newest one
  RollbackReport undo_rollback(bool dry_run = false);

  Retention policy() const;

  // Sets what `changes` sets and removes the settings named in `unset`. Comments in ckpt.toml stay.
  Retention set_policy(const Retention& changes, const std::vector<std::string>& unset = {});

  CheckpointInfo pin(std::string_view ref);
  CheckpointInfo unpin(std::string_view ref);
  CheckpointInfo record(std::string_view ref, const Metrics& metrics);

 private:
  friend struct internal::Access;
  explicit Store(internal::Context context, const std::string& pattern = "");

  std::shared_ptr<const internal::Backend> backend_;
};

}  // namespace ckpt
