#include "foreign/backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "foreign/contents.hpp"
#include "foreign/items.hpp"
#include "foreign/prune.hpp"
#include "foreign/rollback.hpp"
#include "foreign/series.hpp"
#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"

namespace ckpt::internal {
namespace {

class ForeignBackend final : public Backend {
 public:
  ForeignBackend(Context located, std::string pattern)
      : Backend(std::move(located)), run_{context, std::move(pattern)} {}

  std::vector<CheckpointInfo> list(bool all) const override {
    if (!context.only.empty()) return {find("latest")};
    std::vector<CheckpointInfo> infos;
    for (ForeignItem& item : run_.items()) {
      if (all || (item.info.live && item.info.status != Status::incomplete))
        infos.push_back(std::move(item.info));
    }
    return infos;
  }

  CheckpointInfo find(std::string_view ref) const override { return run_.resolve(ref).info; }
  Checkpoint open(std::string_view ref) const override {
    return Contents::to_checkpoint(run_.open(run_.resolve(ref)));
  }

  RunStatus status() const override {
    RunStatus status;
    for (const CheckpointInfo& info : list(false)) {
      if (info.status == Status::ok)
        status.last_progress = std::max(status.last_progress.value_or(Timestamp{}), info.metadata->timestamp);
    }
    return status;
  }

  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const override {
    const bool is_one = ref || !context.only.empty();
    std::vector<CheckpointInfo> infos;
    for (const ForeignItem& item :
         is_one ? std::vector{run_.resolve(ref.value_or("latest"))} : run_.items()) {
      CheckpointInfo& info = infos.emplace_back(run_.verify(item));
      // An incomplete checkpoint counts as damaged if the user asked for it by itself, or if its files have
      // been unchanged for so long that nobody can still be writing them.
      if (info.status == Status::incomplete &&
          (is_one || (info.bytes > 0 && !may_be_written(item.modified, context.now()))))
        info.status = Status::damaged;
    }
    return infos;
  }

  PruneReport prune(const PruneOptions& options) const override { return prune_foreign(run_, options); }
  RollbackReport rollback(std::string_view ref, bool dry_run) const override {
    return rollback_foreign(run_, ref, dry_run);
  }
  RollbackReport undo_rollback(bool dry_run) const override { return undo_foreign_rollback(run_, dry_run); }

  CheckpointInfo set_pinned(std::string_view /*ref*/, bool /*pinned*/) const override {
    fail(ErrorCode::unsupported,
         "another tool's checkpoint can't be pinned; a symbolic link to it, in the same folder, keeps it");
  }

  CheckpointInfo record(std::string_view /*ref*/, const Metrics& /*metrics*/) const override {
    fail(ErrorCode::unsupported, "metrics can't be recorded on another tool's checkpoint; import it first");
  }

  // No event log is kept in another tool's folder, because the tool may have its own events.jsonl.
  bool keeps_events() const override { return false; }

 private:
  ForeignRun run_;
};

// Returns whether libckpt wrote this folder, as a run or as one checkpoint. It checks the start of our JSON
// files, because another tool may use the same file names.
bool is_ours(FileSystem& fs, const Path& folder) {
  for (const std::string_view name : {state_name, writer_name, origin_name, manifest_name}) {
    const auto status = fs.status(folder / name);
    if (!status || status->type != FileType::regular) continue;
    try {
      const Source file = open_source(fs, folder / name);
      if (file->text(0, std::min<std::uint64_t>(file->size(), 64)).find("\"libckpt ") != std::string::npos)
        return true;
    } catch (const Error&) {
      return true;  // The native backend then reports the file as unreadable.
    }
  }
  return false;
}

bool is_foreign_run(FileSystem& fs, const Path& folder, const std::string& pattern) {
  if (pattern.empty()) return has_foreign_names(fs, folder) || fs.status(folder / rollbacks_folder_name);
  for (const std::string& name : fs.list(folder)) {
    const auto status = match_pattern(name, pattern) ? fs.status(folder / name) : std::nullopt;
    if (status && status->type == FileType::regular) return true;
  }
  fail(ErrorCode::not_found, "no file in {} matches the pattern '{}'", folder.native(), pattern);
}

}  // namespace

std::shared_ptr<Backend> foreign_backend(Context context, const std::string& pattern) {
  // Matching an empty name throws if the pattern is invalid.
  if (!pattern.empty()) match_pattern("", pattern);
  FileSystem& fs = *context.fs;
  const Path path = context.directory = normalized(context.directory);
  const auto status = fs.status(path);
  if (!status || status->type == FileType::other) return nullptr;
  const bool is_file = status->type == FileType::regular;
  const Path folder = path.parent_path();
  if (is_file && is_checkpoint_file(path.filename().native()) &&
      (is_ours(fs, folder) || step_in_name(folder.filename().native())))
    return nullptr;
  if (!is_file && pattern.empty() && is_ours(fs, path)) return nullptr;
  const bool is_run = !is_file && is_foreign_run(fs, path, pattern);
  if (!is_run && !is_file && !is_model_folder(fs, path)) return nullptr;
  if (!is_run) {
    context.directory = folder;
    context.only = path.filename();
  }
  return std::make_shared<ForeignBackend>(std::move(context), pattern);
}

}  // namespace ckpt::internal
