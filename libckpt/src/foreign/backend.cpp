#include "foreign/backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "foreign/folders.hpp"
#include "foreign/items.hpp"
#include "foreign/pattern.hpp"
#include "foreign/prune.hpp"
#include "foreign/rollback.hpp"
#include "foreign/scan.hpp"
#include "foreign/series.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/fail.hpp"
#include "store/locate.hpp"
#include "store/policy_file.hpp"

namespace ckpt::internal {
namespace {

class ForeignBackend final : public Backend {
 public:
  ForeignBackend(Context located, std::string pattern)
      : Backend(std::move(located)), run_{context, std::move(pattern)} {}

  std::vector<CheckpointInfo> list(bool all) const override {
    if (!context.only.empty()) return {find("latest")};
    std::vector<CheckpointInfo> infos;
    std::vector<ForeignItem> items = run_.items();
    run_.mark_best(items);
    for (ForeignItem& item : items) {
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

  // Another tool has no heartbeat, so its files are all there is to go by.
  Liveness liveness(std::chrono::seconds stall_timeout) const override {
    return liveness_of(run_.items(), stall_timeout);
  }

  Survey survey(std::chrono::seconds stall_timeout) const override {
    const std::vector<ForeignItem> items = run_.items();
    const Liveness trainer = liveness_of(items, stall_timeout);
    RunSummary run{.state = trainer.state, .detail = trainer.detail};
    for (const ForeignItem& item : items) {
      run.bytes += item.info.bytes;
      if (!item.info.live || item.info.status != Status::ok || item.modified < run.last_checkpoint) continue;
      run.step = item.info.step;
      run.loss = item.info.metadata->loss;
      run.last_checkpoint = item.modified;
    }
    // An older one may be of no use to anybody, but the tool would try to resume from the newest.
    const auto newest = std::ranges::max_element(items, {}, [](const ForeignItem& it) {
      return std::pair(it.info.live && it.info.bytes > 0, it.modified);
    });
    if (newest != items.end() && newest->info.live && newest->info.status != Status::ok &&
        newest->info.bytes > 0 && !may_be_written(newest->modified, context.now()))
      run.problems.push_back(
          fmt::format("{} is {}: {}", newest->info.id, name_of(newest->info.status), newest->info.problem));
    if (!std::isfinite(run.loss.value_or(0))) run.state = RunState::diverged;
    try {
      if (policy() != Retention{}) run.prunable_bytes = prune({.dry_run = true}).freed_bytes;
    } catch (const Error& error) {
      run.problems.emplace_back(error.what());
    }
    return {std::move(run)};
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
         "another tool's checkpoint can't be pinned; to keep it, make a symbolic link to it in the same "
         "folder");
  }

  CheckpointInfo record(std::string_view /*ref*/, const Metrics& /*metrics*/) const override {
    fail(ErrorCode::unsupported, "metrics can't be recorded on another tool's checkpoint; import it first");
  }

  Context home(bool creates) const override { return creates ? run_.created_home() : run_.home(); }

  // No event log is kept in another tool's folder, because the tool may have its own events.jsonl.
  bool keeps_events() const override { return false; }

 private:
  Liveness liveness_of(const std::vector<ForeignItem>& items, std::chrono::seconds stall_timeout) const {
    const bool is_recent = std::ranges::any_of(items, [&](const ForeignItem& it) {
      return it.info.live && context.now() - it.modified <= stall_timeout;
    });
    return {is_recent ? RunState::running : RunState::stopped,
            "another tool's, judged by the age of its files"};
  }

  ForeignRun run_;
};

// Folders inside a checkpoint, such as global_step500 in one of the Trainer's, do not make it a run.
bool is_foreign_run(const ForeignRun& run) {
  FileSystem& fs = *run.context.fs;
  const Path& folder = run.context.directory;
  const std::vector<NamedItem> found = group_entries(run, folder);
  if (!run.pattern.empty() && found.empty())
    fail(ErrorCode::not_found, "no file or folder in {} matches the pattern '{}'", folder.native(),
         run.pattern);
  const FolderLayout* own = run.pattern.empty() ? layout_of_entry(fs, folder) : nullptr;
  const auto is_checkpoint = [&](const NamedItem& it) {
    return !own || !may_hold_files_of(*own, it.item.names[0]);
  };
  return std::ranges::any_of(found, is_checkpoint) || fs.status(run.home().directory / rollbacks_folder_name);
}

}  // namespace

std::shared_ptr<Backend> foreign_backend(Context context, const std::string& pattern) {
  if (!pattern.empty()) check_pattern(pattern);
  FileSystem& fs = *context.fs;
  const Path path = context.directory = normalized(context.directory);
  const auto status = fs.status(path);
  if (!status || status->type == FileType::other) return nullptr;
  const bool is_file = status->type == FileType::regular;
  const Path folder = path.parent_path();
  // The file that describes a Distributed Checkpoint, or a shard, stands for its folder.
  if (is_file && (path.filename() == dcp_metadata_name || path.extension() == ".distcp")) {
    context.directory = folder;
    return foreign_backend(std::move(context), pattern);
  }
  if (is_file && is_checkpoint_file(path.filename().native()) &&
      (is_ours(fs, folder) || step_in_name(folder.filename().native())))
    return nullptr;
  if (!is_file && pattern.empty() && is_ours(fs, path)) return nullptr;
  const bool is_run = !is_file && is_foreign_run({context, pattern});
  if (!is_run && !is_file && !is_model_folder(fs, path) && !layout_of_entry(fs, path)) return nullptr;
  if (!is_run) {
    context.directory = folder;
    context.only = path.filename();
  }
  return std::make_shared<ForeignBackend>(std::move(context), pattern);
}

}  // namespace ckpt::internal
