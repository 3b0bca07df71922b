#pragma once

#include <set>

#include "base/context.hpp"
#include "foreign/series.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "retention/decide.hpp"
#include "store/contents.hpp"

// The checkpoints in a folder that another tool writes.
namespace ckpt::internal {

// Epoch, then step, as the name has them: some trainers count steps from 0 in each epoch.
using Place = std::pair<std::int64_t, std::int64_t>;

struct ForeignItem {
  CheckpointInfo info{};
  Layout layout = Layout::file;
  Place place{};
  Path folder{};                     // the run's, or one of those that rollbacks made
  std::vector<std::string> names{};  // in that folder; first the one whose absence makes it incomplete
  Timestamp modified{};
  std::uint64_t unshared_bytes = 0;
  std::optional<Timestamp> abandoned_at{};
  std::string kept_because{};  // whatever the policy says
  std::string best{};          // the one that it names as its run's best
  bool is_trainers_best = false;
  bool has_optimizer = false;
  ErrorCode problem_code = ErrorCode::damaged;

  Candidate to_candidate(const Retention& policy) const;
};

// No lock tells us of another tool's writing.
inline bool may_be_written(const ForeignItem& item, Timestamp now) {
  return now - item.modified < std::chrono::minutes(2);
}

// A rollback's folder, with this record of it in the file `aside_record_name`.
struct RollbackRecord {
  Path folder{};
  Timestamp time{};
  std::string series{};
  std::string pattern{};
  Place place{};  // of the checkpoint that stayed
  std::vector<std::string> names{};
  bool is_undo = false;
  bool is_being_undone = false;  // an undo has made room for it, and has begun to move it
};

inline constexpr std::string_view rollbacks_folder_name = ".ckpt-rollback";
inline constexpr std::string_view rollback_record_name = "rollback.json";

struct ForeignRun {
  Context context;
  std::string pattern;

  std::optional<SeriesName> recognize(std::string_view name) const;

  // By series, and in it by number; those that were rolled back come last.
  std::vector<ForeignItem> items() const;

  // Also for a name that is in no series.
  ForeignItem item_named(const std::string& name) const;

  std::vector<RollbackRecord> rollbacks() const;  // oldest first
  void store(const RollbackRecord& record) const;

  // Throws what is wrong with it.
  std::shared_ptr<Contents> open(const ForeignItem& item) const;
  CheckpointInfo verify(const ForeignItem& item) const;

  // A step, an id, "latest" or "best", which must mean one checkpoint.
  ForeignItem resolve(std::string_view text) const;
};

// examine.cpp: parses its files, and reads no tensor but a score. What is cut short may still be being
// written.
void examine(FileSystem& fs, ForeignItem& item, const std::optional<SeriesName>& named);
ForeignFile open_files_of(FileSystem& fs, const ForeignItem& item);

// By names alone.
bool has_foreign_names(FileSystem& fs, const Path& folder);

}  // namespace ckpt::internal
