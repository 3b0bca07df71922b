#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/context.hpp"
#include "foreign/series.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "retention/decide.hpp"
#include "store/contents.hpp"

// Finds and opens the checkpoints in a folder that another tool writes.
namespace ckpt::internal {

// A checkpoint's place in its series: the epoch and then the step, as its name gives them. The epoch comes
// first because some trainers count steps from 0 in each epoch.
using Place = std::pair<std::int64_t, std::int64_t>;

inline constexpr const char* optimizer_part = "an optimizer";

// One checkpoint of another tool, which may be a file, several files or a folder.
struct ForeignItem {
  CheckpointInfo info{};
  const NameLayout* name_layout = nullptr;      // Set if its name is in the table.
  const FolderLayout* folder_layout = nullptr;  // Set if it is, or has, a folder.
  Place place{};
  Path folder{};                     // The run's folder, or one that a rollback made.
  std::vector<std::string> names{};  // The checkpoint's entries in `folder`: files by rank, and then folders.
  std::vector<std::optional<std::int64_t>> ranks{};  // The rank in each of those names.
  // The next three are relative to `folder`. The first file is one whose absence makes the checkpoint
  // incomplete.
  std::vector<std::string> files{};
  std::vector<std::string> subfolders{};  // Each comes before its parent.
  std::vector<std::string> links{};       // The symbolic links inside its folders.
  Timestamp modified{};
  std::uint64_t unshared_bytes = 0;
  std::optional<Timestamp> abandoned_at{};
  std::string kept_because{};  // Why it is kept whatever the policy says, or empty.
  // The checkpoints that this one names as its run's best. Lightning names one for each metric that it
  // watches.
  std::vector<std::string> best{};
  bool is_trainers_best = false;
  bool is_needed_to_resume = false;  // The newer ones of its series lack a part.
  std::set<std::string> parts{};     // What it has for a resume besides the weights, such as an optimizer.
  bool may_lack_parts = false;       // Nothing in it shows whether all of `parts` have been written.
  // These three are as in SeriesName.
  bool has_bare_number = false;
  bool has_ambiguous_word = false;
  std::optional<std::int64_t> sure_count{};
  // These three come from the contents, and not from the name.
  std::optional<std::int64_t> stated_step{};
  std::optional<std::int64_t> stated_epoch{};
  std::optional<std::int64_t> planned_steps{};
  ErrorCode problem_code = ErrorCode::damaged;

  bool is_llmc() const { return internal::is_llmc(name_layout); }
  // Whether it is one folder, with no file beside that.
  bool is_folder() const { return folder_layout && names.size() == 1; }

  Candidate to_candidate(const Retention& policy) const;

  // The first reason is the one that is reported.
  void keep(const std::string& reason) {
    if (kept_because.empty()) kept_because = reason;
  }
};

// Another tool takes no lock while it writes, so a recent change is the only sign that it may still be
// writing.
inline bool may_be_written(Timestamp modified, Timestamp now) {
  return now - modified < std::chrono::minutes(2);
}

// A rollback moves the newer checkpoints into a folder of its own, and stores this record there so that it
// can be undone.
struct RollbackRecord {
  Path folder{};
  Timestamp time{};
  std::string series{};
  std::string pattern{};
  Place place{};  // The place of the rollback's target.
  std::vector<std::string> names{};
  bool is_undo = false;
  bool is_being_undone = false;  // An undo has made room for these files, and has begun to move them back.
  std::map<std::string, std::string> pointers{};  // The earlier text of each pointer file that was rewritten.
};

// Accelerate takes every entry of its run's folder for a checkpoint, so our files go into a folder beside
// that. Its name is this, followed by the run's.
inline constexpr std::string_view home_prefix = ".ckpt-for-";

inline constexpr std::string_view rollbacks_folder_name = ".ckpt-rollback";
inline constexpr std::string_view rollback_record_name = "rollback.json";

// Another tool's folder of checkpoints. It caches nothing, so every call reads the folder again.
struct ForeignRun {
  Context context;
  std::string pattern;

  // Returns the context of the folder for our own files: the policy, the lock and what rollbacks set aside.
  // It is the run's folder, unless the tool fails on entries there that it has not written.
  Context home() const;
  Context created_home() const;  // This also makes the folder.

  std::optional<SeriesName> recognize(std::string_view name, EntryType type) const;

  // Returns the checkpoints by series, and within a series by number. Those that were rolled back come last.
  std::vector<ForeignItem> items() const;

  // Returns the files that the pattern leaves out, but that may be other parts of its checkpoints: those of
  // another rank, or an optimizer's.
  std::vector<ForeignItem> partners() const;

  // This also works for a name that belongs to no series.
  ForeignItem item_named(const std::string& name) const;

  std::vector<RollbackRecord> rollbacks() const;  // Oldest first.
  void store(const RollbackRecord& record) const;

  // Throws the item's problem if its status is not ok.
  std::shared_ptr<Contents> open(const ForeignItem& item) const;
  CheckpointInfo verify(const ForeignItem& item) const;

  // Resolves a step, an id, "latest" or "best". Throws unless it selects exactly one checkpoint.
  ForeignItem resolve(std::string_view text) const;
  void mark_best(std::vector<ForeignItem>& items) const;  // Each series has its own.
};

// Fills in `item` by parsing its files, and reads no tensor except single numbers such as a score. A
// truncated checkpoint counts as incomplete and not as damaged, because it may still be being written.
void examine(FileSystem& fs, ForeignItem& item, const std::optional<SeriesName>& named);
ForeignFile open_files_of(FileSystem& fs, const ForeignItem& item);

// Returns whether the checkpoint's files have been written, added to or removed since it was examined.
bool has_changed(FileSystem& fs, const ForeignItem& item);

void keep_best_named_by(const ForeignItem& newest, std::span<ForeignItem> items);

}  // namespace ckpt::internal
