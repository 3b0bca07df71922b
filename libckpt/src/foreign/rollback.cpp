#include "foreign/rollback.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "foreign/pointers.hpp"
#include "foreign/redirect.hpp"
#include "foreign/series.hpp"
#include "foreign/succession.hpp"
#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/text/units.hpp"
#include "store/safe_removal.hpp"

namespace ckpt::internal {
namespace {

// The checkpoints and files that a rollback must move away, because the tool would otherwise resume from
// them.
struct Branch {
  std::vector<CheckpointInfo> infos;
  std::vector<std::string> names;   // In the order in which they are moved.
  std::vector<std::string> latest;  // Those of `names` that stand for the newest, such as last.ckpt.
};

Branch branch_after(const ForeignRun& run, const std::vector<ForeignItem>& items, const std::string& series,
                    const Place& place) {
  Branch branch;
  std::set<std::string> others;
  std::set<std::string> pointed_at;  // Pointer files are rewritten, or have a warning of their own.
  for (const Pointer& pointer : read_pointers(run.context)) pointed_at.insert(pointer.naming());
  for (const Pointer& link : read_resume_links(run.context)) pointed_at.insert(link.naming());
  for (const ForeignItem& item : items) {
    const bool is_on_line = is_same_line(item.info.series, series);
    if (item.info.live && !is_on_line) others.insert(item.info.series);
    if (!item.info.live || !is_on_line || item.place <= place) continue;
    if (item.info.status == Status::incomplete && may_be_written(item.modified, run.context.now()))
      fail(ErrorCode::busy, "{} is being written; stop the trainer first, and wait two minutes",
           item.info.id);
    if (item.info.pinned && !pointed_at.contains(item.kept_because))
      run.context.log.warn("{} is set aside, although {}", item.info.id, item.kept_because);
    branch.infos.push_back(item.info);
    branch.names.insert(branch.names.begin(), item.names.begin(), item.names.end());
  }
  for (const std::string& name : run.context.fs->list(run.context.directory)) {
    if (!is_latest_of(name, series)) continue;
    if (std::ranges::any_of(others, [&](const std::string& it) { return is_latest_of(name, it); })) {
      run.context.log.warn(
          "{} may belong to another series of checkpoints, so it stays as it is; check it before you restart "
          "the trainer",
          name);
    } else {
      branch.latest.push_back(name);
    }
  }
  branch.names.insert(branch.names.begin(), branch.latest.begin(), branch.latest.end());
  return branch;
}

void move_name(FileSystem& fs, const Path& from, const Path& to, const std::string& name) {
  if (fs.status(to / name))
    fail(ErrorCode::invalid_state, "can't move a checkpoint to {}, because that name is taken",
         (to / name).native());
  fs.rename(from / name, to / name);
  sync_directory(fs, to);
  sync_directory(fs, from);
}

// The record is stored first, so that an undo finds whatever was moved before a crash. The pointer files
// come next, so that they never name a checkpoint that is gone.
void set_aside(const ForeignRun& run, RollbackRecord record, const std::vector<Redirection>& redirections) {
  if (record.names.empty() && redirections.empty()) return;
  for (const Redirection& it : redirections) record.pointers[it.pointer.name] = it.pointer.text;
  const std::vector<RollbackRecord> earlier = run.rollbacks();
  std::int64_t number = earlier.empty() ? 0 : parse_count(earlier.back().folder.filename().native());
  const Path home = run.home().directory;
  do {
    record.folder = home / rollbacks_folder_name / fmt::format("{:06}", ++number);
  } while (run.context.fs->status(record.folder));
  const auto device_of = [&](const Path& path) {
    return run.context.fs->status(path).value_or(FileStatus{}).device;
  };
  if (device_of(home) != device_of(run.context.directory)) {
    fail(ErrorCode::unsupported,
         "{} is a mount point, so its checkpoints can't be set aside in {}; move the later checkpoints away "
         "yourself",
         run.context.directory.native(), home.native());
  }
  record.time = run.context.now();
  record.pattern = run.pattern;
  run.store(record);
  for (const Redirection& it : redirections) it.apply(run.context);
  for (const std::string& name : record.names)
    move_name(*run.context.fs, run.context.directory, record.folder, name);
}

void replace_with_copy(FileSystem& fs, const Path& from, const Path& to) {
  const auto source = fs.open(from);
  PendingFile(fs, to, [&](const Sink& sink) { stream_file(*source, 0, source->size(), sink); }).publish();
}

// An entry such as last.ckpt must be a copy, because the tool would write through a link and destroy its
// target. In a folder, the marker comes last.
void put_copy(FileSystem& fs, const ForeignItem& target, const Path& copy) {
  if (!target.is_folder()) return replace_with_copy(fs, target.info.path, copy);
  if (const NameLayout* layout = layout_of_series(target.info.series);
      layout && !layout->copied_file.empty()) {
    const Path file = target.info.path / layout->copied_file;
    if (fs.status(file)) replace_with_copy(fs, file, copy);
    return;
  }
  for (const std::string& file : target.files | std::views::reverse) {
    const Path to = copy / Path(file).lexically_relative(target.names[0]);
    create_directories(fs, to.parent_path(), Owner::directory);
    replace_with_copy(fs, target.folder / file, to);
  }
}

RollbackRecord last_rollback(const ForeignRun& run) {
  std::vector<RollbackRecord> rollbacks = run.rollbacks();
  std::erase_if(rollbacks, [](const RollbackRecord& it) { return it.is_undo; });
  if (rollbacks.empty())
    fail(ErrorCode::invalid_state, "{} has no rollback to undo, or what it set aside has been pruned",
         run.context.directory.native());
  return rollbacks.back();
}

RollbackReport bring_back(const ForeignRun& run, RollbackRecord record, bool dry_run) {
  FileSystem& fs = *run.context.fs;
  const std::vector<ForeignItem> items = run.items();
  // An interrupted rollback has left some of its files where they were. They must not be taken for a newer
  // branch.
  const auto was_moved = [&](const std::string& name) { return fs.status(record.folder / name).has_value(); };
  const auto has_stayed = [&](const std::string& name) {
    const auto status = std::ranges::count(record.names, name) > 0 && !was_moved(name)
                            ? fs.status(run.context.directory / name)
                            : std::nullopt;
    return status && (record.is_being_undone || status->modified <= record.time);
  };
  for (const std::string& name : record.names) {
    if (!was_moved(name) && !has_stayed(name))
      fail(ErrorCode::invalid_state, "the rollback can't be undone: {} has been pruned", name);
  }
  Branch newer = record.is_being_undone ? Branch() : branch_after(run, items, record.series, record.place);
  std::erase_if(newer.names, has_stayed);
  std::erase_if(newer.infos, [&](const CheckpointInfo& it) { return has_stayed(it.id); });
  for (const std::string& name : record.names) {
    if (was_moved(name) && fs.status(run.context.directory / name) &&
        std::ranges::count(newer.names, name) == 0)
      fail(ErrorCode::invalid_state,
           "the rollback can't be undone: {} is in the way; move it out of the run's folder", name);
  }
  RollbackReport report{.abandoned = newer.infos};
  for (CheckpointInfo& info : report.abandoned) info.live = false;
  Place newest;
  for (const ForeignItem& item : items) {
    const bool comes_back = item.folder == record.folder && !is_latest_of(item.names[0], record.series);
    const bool stays =
        item.info.live && is_same_line(item.info.series, record.series) && item.place <= record.place;
    if (!comes_back && !stays) continue;
    CheckpointInfo info = item.info;
    info.id = info.path.filename();
    info.path = run.context.directory / info.id;
    info.live = true;
    if (info.status == Status::ok && item.place >= std::exchange(newest, std::max(newest, item.place)))
      report.latest = info;
    if (comes_back) report.revived.push_back(std::move(info));
  }
  if (dry_run) return report;
  set_aside(run, {.series = record.series, .place = record.place, .names = newer.names, .is_undo = true}, {});
  record.is_being_undone = true;
  run.store(record);
  for (auto name = record.names.rbegin(); name != record.names.rend(); ++name) {
    if (was_moved(*name)) move_name(fs, record.folder, run.context.directory, *name);
  }
  restore_pointers(run, record);
  fs.remove_file(record.folder / rollback_record_name);
  sync_directory(fs, record.folder);
  if (fs.list(record.folder).empty()) fs.remove_directory(record.folder);
  return report;
}

void warn_of_other_series(const ForeignRun& run, const std::vector<ForeignItem>& items,
                          const ForeignItem& target) {
  for (const ForeignItem& item : items) {
    const auto is_later = [&](const ForeignItem& it) {
      return it.info.live && it.info.series == item.info.series && it.place > item.place;
    };
    if (item.info.live && item.place == target.place && !is_same_line(item.info.series, target.info.series) &&
        std::ranges::any_of(items, is_later))
      run.context.log.warn(
          "{} is another series, and stays as it is; if it belongs to this run, also roll back to {}",
          item.info.series, item.info.id);
  }
}

void warn_of_bare_numbers(const ForeignRun& run, std::vector<ForeignItem>& items, const ForeignItem& target) {
  const std::vector<Series> all = series_in(items);
  const auto series = std::ranges::find(all, target.info.series, &Series::name);
  if (series != all.end() && !counts_progress(*series, all))
    run.context.log.warn(
        "the numbers in {} may count parts, ranks or separate models; if so, undo this with `ckpt rollback "
        "--undo`",
        series->name);
}

ForeignItem verified_target(const ForeignRun& run, std::string_view ref) {
  ForeignItem target = run.resolve(ref);
  // The name of one file stands for all that belong to its checkpoint.
  for (ForeignItem& item : run.items()) {
    if (item.folder == target.folder && std::ranges::count(item.names, target.names[0]) > 0)
      target = std::move(item);
  }
  if (const CheckpointInfo found = run.verify(target); found.status != Status::ok)
    fail(ErrorCode::damaged, "{} is {}: {}", found.id, name_of(found.status), found.problem);
  if (target.info.series.empty() || is_latest_of(target.names[0], target.info.series))
    fail(ErrorCode::invalid_argument,
         "{} is not in a numbered series of checkpoints; describe the series' names with --pattern",
         target.info.id);
  return target;
}

// Another tool's files take no reader's lock, so a prune may have deleted the target since it was read.
void check_still_there(const ForeignRun& run, const ForeignItem& target) {
  for (const std::string& name : target.names) {
    if (!run.context.fs->status(target.folder / name))
      fail(ErrorCode::not_found, "can't roll back to {}: it has just been deleted", target.info.id);
  }
  // A prune leaves a Trainer's folder in place if it also holds the user's files.
  if (has_changed(*run.context.fs, target))
    fail(ErrorCode::busy, "can't roll back to {}: it has changed since it was checked", target.info.id);
}

RollbackReport go_back_to(const ForeignRun& run, ForeignItem target, bool dry_run) {
  RollbackReport report;
  for (const RollbackRecord& record : run.rollbacks()) {
    if (record.folder != target.folder) continue;
    report = bring_back(run, record, dry_run);
    std::erase_if(report.revived, [&](const CheckpointInfo& it) { return it.step > target.info.step; });
    report.latest = target.info;
    if (dry_run) return report;
    target = run.resolve(target.info.path.filename().native());
  }
  std::vector<ForeignItem> items = run.items();
  const Branch branch = branch_after(run, items, target.info.series, target.place);
  warn_of_other_series(run, items, target);
  warn_of_bare_numbers(run, items, target);
  const std::vector<Redirection> redirections = redirections_to(run, items, target);
  if (!dry_run)
    set_aside(run, {.series = target.info.series, .place = target.place, .names = branch.names},
              redirections);
  for (const Redirection& it : redirections)
    run.context.log.warn("{} {} {}", it.pointer.name, dry_run ? "would name" : "now names",
                         it.pointer.is_link ? Path(it.new_text).filename().native() : target.info.id);
  for (const std::string& name : branch.latest) {
    run.context.log.warn("{} {} set aside, with a copy of {} in its place", name, dry_run ? "would be" : "is",
                         target.info.id);
    if (!dry_run) put_copy(*run.context.fs, target, run.context.directory / name);
  }
  report.latest = target.info;
  if (report.revived.empty()) report.abandoned = branch.infos;
  for (CheckpointInfo& info : report.abandoned) info.live = false;
  return report;
}

}  // namespace

RollbackReport rollback_foreign(const ForeignRun& run, std::string_view ref, bool dry_run) {
  const auto hold = [&] { return verified_target(run, ref); };
  const auto check_again = [&](const ForeignItem& target) {
    check_still_there(run, target);
    return target;
  };
  const auto remove = [&](const ForeignItem& target) { return go_back_to(run, target, dry_run); };
  return remove_safely(dry_run ? run.context : run.created_home(), dry_run ? Locking::none : Locking::store,
                       hold, check_again, remove);
}

RollbackReport undo_foreign_rollback(const ForeignRun& run, bool dry_run) {
  last_rollback(run);  // This throws before the lock is taken, so that a refusal leaves no lock file.
  const RemovalLocks locks(run.home(), dry_run ? Locking::none : Locking::store);
  const RollbackRecord record = last_rollback(run);
  return bring_back({run.context, record.pattern}, record, dry_run);
}

}  // namespace ckpt::internal
