#include <algorithm>
#include <set>

#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "store/locks.hpp"

namespace ckpt::internal {
namespace {

// What lies in the way of the tool's own resume.
struct Branch {
  std::vector<CheckpointInfo> infos;
  std::vector<std::string> names;   // in the order in which they go
  std::vector<std::string> latest;  // of those, the likes of last.ckpt
};

Branch branch_after(const ForeignRun& run, const std::vector<ForeignItem>& items, const std::string& series,
                    std::int64_t step) {
  Branch branch;
  std::set<std::string> others;
  for (const ForeignItem& item : items) {
    if (item.info.live && item.info.series != series) others.insert(item.info.series);
    if (!item.info.live || item.info.series != series || item.info.step <= step) continue;
    if (item.info.status == Status::incomplete && may_be_written(item, run.context.now()))
      fail(ErrorCode::busy, "{} is being written; stop the trainer first, and wait two minutes",
           item.info.id);
    branch.infos.push_back(item.info);
    branch.names.insert(branch.names.begin(), item.names.begin(), item.names.end());
  }
  for (const std::string& name : run.context.fs->list(run.context.directory)) {
    if (!is_latest_of(name, series)) continue;
    if (std::ranges::any_of(others, [&](const std::string& it) { return is_latest_of(name, it); })) {
      run.context.log.warn("{} may be of another series, so it stays as it is", name);
    } else {
      branch.latest.push_back(name);
    }
  }
  branch.names.insert(branch.names.begin(), branch.latest.begin(), branch.latest.end());
  return branch;
}

void move_name(FileSystem& fs, const Path& from, const Path& to, const std::string& name) {
  if (fs.status(to / name)) fail(ErrorCode::invalid_state, "{} is in the way", (to / name).native());
  fs.rename(from / name, to / name);
  sync_directory(fs, to);
  sync_directory(fs, from);
}

// The record comes first, so that an undo finds whatever was moved before a crash.
void set_aside(const ForeignRun& run, Aside aside) {
  if (aside.names.empty()) return;
  const std::vector<Aside> earlier = run.asides();
  std::int64_t number = earlier.empty() ? 0 : parse_count(earlier.back().folder.filename().native());
  do {
    aside.folder = run.context.directory / asides_name / fmt::format("{:06}", ++number);
  } while (run.context.fs->status(aside.folder));
  aside.time = run.context.now();
  run.store(aside);
  for (const std::string& name : aside.names)
    move_name(*run.context.fs, run.context.directory, aside.folder, name);
}

// A copy, since the tool would write through a link and destroy the target.
void copy_file(FileSystem& fs, const Path& from, const Path& to) {
  const Source source = open_source(fs, from);
  PendingFile(fs, to, [&](const Sink& sink) {
    for (Cursor cursor(source); cursor.remaining() > 0;)
      sink(bytes_of(cursor.take(std::min<std::uint64_t>(cursor.remaining(), 8 << 20))));
  }).publish();
}

Aside last_rollback(const ForeignRun& run) {
  std::vector<Aside> asides = run.asides();
  std::erase_if(asides, [](const Aside& it) { return it.is_undo; });
  if (asides.empty())
    fail(ErrorCode::invalid_state, "{} has no rollback to undo, or what it set aside has been pruned",
         run.context.directory.native());
  return asides.back();
}

}  // namespace

RollbackReport rollback_foreign(const ForeignRun& run, std::string_view ref, bool dry_run) {
  const ForeignItem target = run.resolve(ref);
  if (!target.info.live)
    fail(ErrorCode::invalid_state, "{} was set aside; --undo brings it back", target.info.id);
  if (const CheckpointInfo found = run.verify(target); found.status != Status::ok)
    fail(ErrorCode::damaged, "{} is {}: {}", found.id, name_of(found.status), found.problem);
  if (target.info.series.empty())
    fail(ErrorCode::invalid_argument, "{} is in no numbered series; --pattern can name one", target.info.id);
  const Lock lock = dry_run ? Lock() : lock_store(run.context);
  const Branch branch = branch_after(run, run.items(), target.info.series, target.info.step);
  if (!dry_run) {
    set_aside(run, {.series = target.info.series, .step = target.info.step, .names = branch.names});
    for (const std::string& name : branch.latest)
      copy_file(*run.context.fs, target.info.path, run.context.directory / name);
  }
  RollbackReport report{target.info, branch.infos};
  for (CheckpointInfo& info : report.abandoned) info.live = false;
  return report;
}

RollbackReport undo_foreign_rollback(const ForeignRun& run, bool dry_run) {
  FileSystem& fs = *run.context.fs;
  last_rollback(run);  // a refusal must not even leave a lock file
  const Lock lock = dry_run ? Lock() : lock_store(run.context);
  Aside aside = last_rollback(run);
  const std::vector<ForeignItem> items = run.items();
  // A rollback that was cut short has left some of its names where they were. They are no newer branch.
  const auto is_aside = [&](const std::string& name) { return fs.status(aside.folder / name).has_value(); };
  const auto has_stayed = [&](const std::string& name) {
    const auto status = std::ranges::count(aside.names, name) > 0 && !is_aside(name)
                            ? fs.status(run.context.directory / name)
                            : std::nullopt;
    return status && (aside.is_coming_back || status->modified <= aside.time);
  };
  for (const std::string& name : aside.names) {
    if (!is_aside(name) && !has_stayed(name))
      fail(ErrorCode::invalid_state, "the rollback can't be undone: {} has been pruned", name);
  }
  Branch newer = aside.is_coming_back ? Branch() : branch_after(run, items, aside.series, aside.step);
  std::erase_if(newer.names, has_stayed);
  std::erase_if(newer.infos, [&](const CheckpointInfo& it) { return has_stayed(it.id); });
  RollbackReport report{.abandoned = newer.infos};
  for (CheckpointInfo& info : report.abandoned) info.live = false;
  for (const ForeignItem& item : items) {
    const bool comes_back = item.folder == aside.folder && !is_latest_of(item.names[0], aside.series);
    const bool stays = item.info.live && item.info.series == aside.series && item.info.step <= aside.step;
    if (!comes_back && !stays) continue;
    CheckpointInfo info = item.info;
    info.id = info.path.filename();
    info.path = run.context.directory / info.id;
    info.live = true;
    if (info.status == Status::ok) report.latest = info;
    if (comes_back) report.revived.push_back(std::move(info));
  }
  if (dry_run) return report;
  set_aside(run, {.series = aside.series, .step = aside.step, .names = newer.names, .is_undo = true});
  aside.is_coming_back = true;
  run.store(aside);
  for (auto name = aside.names.rbegin(); name != aside.names.rend(); ++name) {
    if (is_aside(*name)) move_name(fs, aside.folder, run.context.directory, *name);
  }
  fs.remove_file(aside.folder / aside_record_name);
  sync_directory(fs, aside.folder);
  if (fs.list(aside.folder).empty()) fs.remove_directory(aside.folder);
  return report;
}

}  // namespace ckpt::internal
