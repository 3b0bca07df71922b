#include "foreign/prune.hpp"

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "foreign/prune_plan.hpp"
#include "foreign/series.hpp"
#include "formats/fail.hpp"
#include "retention/decide.hpp"
#include "retention/settings.hpp"
#include "store/policy_file.hpp"
#include "store/safe_removal.hpp"

namespace ckpt::internal {
namespace {

// The file that marks the checkpoint as complete is removed first, and durably, so that the tool never
// mistakes the rest for a whole checkpoint.
void remove_item(FileSystem& fs, const ForeignItem& item, PruneReport& report) {
  for (const std::string& file : item.files) {
    remove_file_if_there(fs, item.folder / file);
    if (&file == item.files.data()) sync_directory(fs, (item.folder / file).parent_path());
  }
  for (const std::string& subfolder : item.subfolders) {
    const Path path = item.folder / subfolder;
    if (fs.status(path) && fs.list(path).empty()) fs.remove_directory(path);
  }
  if (!item.subfolders.empty() && fs.status(item.folder / item.subfolders.back()))
    report.warnings.push_back(
        fmt::format("{} also holds files that are not {}; they stay", item.info.id,
                    item.folder_layout == &trainer_layout() ? "the Trainer's" : "its trainer's"));
}

// Other tools do not sync what they write, so a power cut could lose the newest checkpoint after the older
// ones have been deleted.
void sync_before_deleting(FileSystem& fs, const ForeignItem& newest) {
  for (const std::string& file : newest.files) {
    const auto status = fs.status(newest.folder / file);
    if (!status || status->type == FileType::regular) fs.open(newest.folder / file)->sync();
  }
  for (const std::string& subfolder : newest.subfolders) sync_directory(fs, newest.folder / subfolder);
  sync_directory(fs, newest.folder);
}

// The tool takes none of our locks, and neither does mv. Since the plan was made, they may have begun to
// overwrite the checkpoint, or have taken away the one that was to stay in its place.
std::string change_since_plan(FileSystem& fs, const ForeignPlan& plan, const ForeignItem& item) {
  if (fs.status(item.info.path) && has_changed(fs, item)) return "it is being written again";
  for (const std::size_t position : plan.relied_on) {
    const ForeignItem& kept = plan.items[position];
    if (kept.info.series == item.info.series && has_changed(fs, kept))
      return kept.info.id + " has changed since it was checked";
  }
  return {};
}

void try_to_remove(FileSystem& fs, const ForeignPlan& plan, std::size_t position, bool dry_run,
                   PruneReport& report) {
  const ForeignItem& item = plan.items[position];
  try {
    if (std::string change = change_since_plan(fs, plan, item); !change.empty()) {
      report.decisions[position] = {item.info, true, std::move(change)};
      return;
    }
    if (!dry_run) remove_item(fs, item, report);
    report.freed_bytes += item.unshared_bytes;
  } catch (const Error& error) {
    report.decisions[position] = {item.info, true, "could not be deleted"};
    report.errors.emplace_back(error.what());
  }
}

// A record without its checkpoints may be the first file of a copy to arrive. So it goes only if this prune
// has deleted from its folder, or if the folder has not changed for a day.
void remove_empty_rollback_folders(const ForeignRun& run, const std::set<Path>& deleted_from) {
  FileSystem& fs = *run.context.fs;
  for (const RollbackRecord& record : run.rollbacks()) {
    const auto is_link_or_record_file = [&](const std::string& name) {
      return name == rollback_record_name ||
             fs.status(record.folder / name).value_or(FileStatus{}).is_symlink;
    };
    const bool has_lost_checkpoints = std::ranges::any_of(
        record.names, [&](const std::string& it) { return !fs.status(record.folder / it); });
    const auto status = fs.status(record.folder);
    const bool is_settled = deleted_from.contains(record.folder) ||
                            (status && run.context.now() - status->modified >= settling_time);
    const std::vector<std::string> names = fs.list(record.folder);
    if (record.is_being_undone || !has_lost_checkpoints || !is_settled ||
        !std::ranges::all_of(names, is_link_or_record_file))
      continue;
    for (const std::string& name : names) fs.remove_file(record.folder / name);
    fs.remove_directory(record.folder);
  }
}

}  // namespace

PruneReport prune_foreign(const ForeignRun& run, const PruneOptions& options) {
  const Context& context = run.context;
  const Retention policy = overridden(read_policy(run.home()), options.overrides);
  const bool may_delete = !options.dry_run && policy != Retention{};
  const auto hold = [&] {
    Verified verified;
    try {
      if (may_delete) plan_foreign_prune(run, policy, &verified);
    } catch (const Error&) {
      // Ignored: without the lock, another prune may remove a folder during the scan. A lasting fault is
      // thrown again under the lock.
    }
    return verified;
  };
  const auto check_again = [&](Verified& verified) {
    return plan_foreign_prune(run, policy, may_delete ? &verified : nullptr);
  };
  const auto remove = [&](ForeignPlan plan) {
    PruneReport report{.decisions = std::move(plan.decisions), .warnings = std::move(plan.warnings)};
    if (may_delete) {
      for (const std::size_t position : plan.relied_on)
        sync_before_deleting(*context.fs, plan.items[position]);
    }
    std::set<Path> deleted_from;
    for (std::size_t position = 0; position < plan.items.size(); ++position) {
      if (!report.decisions[position].keep)
        try_to_remove(*context.fs, plan, position, options.dry_run, report);
      if (!report.decisions[position].keep) deleted_from.insert(plan.items[position].folder);
    }
    if (may_delete) remove_empty_rollback_folders(run, deleted_from);
    return report;
  };
  return remove_safely(may_delete ? run.created_home() : context, may_delete ? Locking::store : Locking::none,
                       hold, check_again, remove);
}

}  // namespace ckpt::internal
