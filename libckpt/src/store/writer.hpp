#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "store/catalog.hpp"
#include "store/known_state.hpp"
#include "store/trainer_policy.hpp"
#include "store/writer_file.hpp"

namespace ckpt::internal {

// The reason of a checkpoint that was saved to hold metrics begins with this.
inline constexpr const char* recorded_reason = "metrics recorded";

enum class WriterKind : std::uint8_t {
  trainer,
  // A save without a Manager. All of them in one directory count as one writer, so that state.json does not
  // grow with each. Its caller holds weights that must reach the disk, so it repairs a state that a trainer
  // refuses.
  single_save,
};

// Adds checkpoints to a store and prunes it, on behalf of a trainer. Only one thread may use it at a time.
//
// Invariant: it holds the writer lock for as long as it lives, so a store has one writer where the file
// system has locks. A folder gets its origin before any data, and its manifest only after all data is
// durable. A crash therefore leaves either a whole checkpoint or a leftover that the next writer can clear.
class StoreWriter {
 public:
  // Creates the store if need be, takes the writer lock and clears what earlier writers left. A writer that
  // `has_mirror` leaves the policy alone until reopen(), because an empty directory may not be a new run.
  StoreWriter(const Context& context, const Retention& wanted, WriterKind kind = WriterKind::trainer,
              bool has_mirror = false);
  StoreWriter(const StoreWriter&) = delete;
  StoreWriter& operator=(const StoreWriter&) = delete;
  ~StoreWriter();

  Catalog& catalog() { return *catalog_; }
  const Retention& policy() const { return policy_.current(); }

  // Makes `item` the parent of the next checkpoint, after a resume. Sound checkpoints that follow it leave
  // the live line when the next save begins. `seen` is the catalog that it is in, which may show a mirror
  // too.
  void continue_from(const Catalog& seen, const Item& item);
  void continue_from(const Item& item) { continue_from(*catalog_, item); }
  const std::string& parent() const { return parent_; }  // The last that was saved or resumed.
  void set_parent(const std::string& id) { parent_ = id; }

  // Reads the store again, after a mirror's state has been merged into it or this writer has rewound it.
  void reopen();

  // A save is begin(), then the caller's own durable writes into the new folder, then commit() or give_up().
  // The checkpoint is durable when commit() returns. If begin() or commit() throws, nothing of the save is
  // left, as far as the disk allows. The caller must not rescan or prune in between, because the unfinished
  // folder would look like a dead writer's leftover.
  Manifest begin(const Metadata& metadata);
  void commit(const Manifest& manifest);
  void give_up(const Manifest& manifest);

  // These two replace begin() and commit() for a save whose folder is not in the store. begin_elsewhere()
  // returns the manifest and the text of the origin file. note_saved() logs the finished save.
  std::pair<Manifest, std::string> begin_elsewhere(const Metadata& metadata);
  void note_saved(const Manifest& manifest);

  // Returns this writer's token, or an empty string if writer.json could not be written.
  std::string announced_token() const { return file_->is_announced() ? file_->token() : ""; }

  // These two only warn of a failure, and once for each problem, because a run must not end when cleaning up
  // fails.
  void prune();
  void reload_policy() { policy_.reload(); }

  // Prunes ahead of a save of `bytes`, as store/prune.hpp describes, and only warns of a failure.
  std::uint64_t make_room(std::uint64_t bytes, bool dry_run);

  void mark_finished();
  void note_stop(bool is_asked_to_stop) { file_->note_stop(is_asked_to_stop); }

  // Throws ErrorCode::busy if another host has taken the store over or rolled it back. Where locks do not
  // reach across hosts, only this check keeps two writers from mixing their lines.
  void check_not_superseded();

 private:
  void open_catalog(WriterKind kind);
  void reload_state();
  void register_writer_and_branch();
  bool is_registered() const;
  void restore_own_files();
  void reload_checked_state();
  bool prepare_prune();
  bool may_be_scored_later() const;
  std::string next_name(std::int64_t step, int attempt);
  std::string create_folder(std::int64_t step);
  Manifest next_manifest(const Metadata& metadata, const std::function<std::string()>& name);
  std::string add_origin(Manifest& manifest) const;
  void write_origin(Manifest& manifest);
  void publish(const Manifest& manifest);
  void reload_in_catalog(const std::string& name);
  void discard(const std::string& name);
  void warn_once(const std::string& message);

  const Context& context_;
  Lock lock_;
  std::optional<WriterFile> file_;
  std::string line_token_;  // Stands for this writer in its checkpoints and in state.json.
  TrainerPolicy policy_;
  std::optional<std::int64_t> registered_from_;  // Its first sequence number in state.json.
  Path marker_;                                  // The marker of the save under way.
  std::optional<Catalog> catalog_;
  std::optional<KnownState> known_state_;
  bool has_repaired_ = false;
  // The policy's metric is missing, and may come with the first evaluation.
  bool awaits_first_score_ = false;
  std::set<std::string> not_discarded_;  // The folders of failed saves that are still to be removed.
  std::size_t known_moves_ = 0;
  std::map<std::int64_t, int> attempts_;  // By step, in a mirrored run.
  std::int64_t last_sequence_ = 0;
  std::string parent_;
  std::optional<std::int64_t> branch_from_;
  std::set<std::string> warned_;
};

}  // namespace ckpt::internal
