#include "mirror/sync.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "mirror/backend.hpp"
#include "mirror/download.hpp"
#include "mirror/uploader.hpp"
#include "store/locate.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/repair.hpp"
#include "store/safe_removal.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

// A run has one mirror on record. A copy to or from anywhere else leaves that record alone.
bool is_own_mirror(const Context& local, const Address& address) {
  const auto record = read_mirror_record(local);
  return !record || record->is_copy || record->address.empty() || record->address == address.text;
}

// Goes by mirror.json too, so that a checkpoint which the mirror has had and pruned does not count.
bool has_unsent_checkpoint(const Link& link, const Catalog& local, const MirrorScan& scan) {
  const MirrorRecord record = link.record().value_or(MirrorRecord{});
  return std::ranges::any_of(local.items(), [&](const Item& it) {
    return it.ours && it.is_sound() && !scan.whole(it.name(), *it.entry.identity()) &&
           !record.find(*it.entry.identity(), it.name());
  });
}

// Returns the changes that turn `pins` and `policy` into the directory's pins and policy.
std::vector<Change> changes_since(const Catalog& local, const std::set<std::int64_t>& pins,
                                  const Settings& policy) {
  std::vector<Change> changes;
  for (const auto& [id, it] : local.mirror().value_or(MirrorRecord{}).checkpoints) {
    const bool is_pinned = local.state().pins.contains(it.sequence);
    if (is_pinned != pins.contains(it.sequence))
      changes.push_back(
          {.kind = is_pinned ? Change::Kind::pin : Change::Kind::unpin, .id = id, .sequence = it.sequence});
  }
  Settings wanted = has_policy_file(local.context()) ? to_settings(read_policy(local.context())) : policy;
  if (wanted == policy) return changes;
  for (const auto& [name, value] : policy) wanted.emplace(name, "");
  changes.push_back({.kind = Change::Kind::policy, .settings = std::move(wanted)});
  return changes;
}

// A trainer elsewhere may own the mirror. So a sync takes over only to send checkpoints or a rollback, and
// only from an owner that this directory has been merged with. Returns whether it owns the mirror now.
bool take_over(const Link& link, MirrorScan& scan, Ownership& ownership) {
  const bool is_ours = ownership.has_last_claim(scan);
  if (!is_ours && link.is_recorded && !scan.owner().empty()) {
    const Catalog local(link.local);
    const MirrorRecord record = link.record().value_or(MirrorRecord{});
    const Lead lead = compare_lines(local, scan);
    const bool must_own = lead.local_is_ahead || has_unsent_checkpoint(link, local, scan);
    if (!lead.mirror_is_ahead && record.owner != scan.owner()) {
      if (!must_own && changes_since(local, record.state.value_or(StoreState{}).pins, record.policy).empty())
        return false;
      fail(ErrorCode::busy,
           "a trainer on {0} has claimed the mirror {1}; if that trainer has ended, run `ckpt sync {1} {2}` "
           "first, and then try again",
           scan.claim().host, link.mirror.address().text, link.local.directory.native());
    }
    if (!must_own) {
      merge_from_mirror(link, scan, Merge::stay);
      const Settings policy = to_settings(read_policy(scan.context()));
      for (Change& change : changes_since(Catalog(link.local), scan.catalog().state().pins, policy))
        link.mirror.publish(scan, std::move(change));
      return false;
    }
  }
  merge_from_mirror(link, scan, Merge::stay);
  if (is_ours) {
    ownership.keep_last_claim(scan);
  } else {
    ownership.claim(scan, Merge::stay);
  }
  return true;
}

SyncReport send_run(const Context& local, const Address& address, const ProgressReport& progress) {
  if (!local.only.empty())
    fail(ErrorCode::invalid_argument, "{} is one checkpoint; sync takes a run's directory", local.only);
  if (address.kind == Address::Kind::directory) {
    if (is_same_file(*local.fs, local.directory, address.path))
      fail(ErrorCode::invalid_argument, "{} can't be its own mirror", address.text);
    Context target = local;
    target.directory = address.path;
    if (local.fs->status(target.directory)) lock_writer(target, false);
  }
  const Mirror mirror(local, address);
  const Link link{local, mirror, is_own_mirror(local, address)};
  Uploader uploader(link, false);
  if (!uploader.lock_directory())
    fail(ErrorCode::busy, "{} is being mirrored by its trainer or by another sync", local.directory.native());
  mirror.remote().tick = [&](std::uint64_t bytes) {
    progress(std::min(uploader.bytes_sent() + bytes, uploader.bytes_in_all()), uploader.bytes_in_all());
  };
  if (!take_over(link, *mirror.scan(), uploader.ownership())) return {};
  Uploader::Result result = uploader.catch_up(true);
  SyncReport report{std::move(result.sent), std::move(result.deleted)};
  for (const auto& [id, cause] : result.unsendable) report.errors.push_back(fmt::format("{}: {}", id, cause));
  return report;
}

SyncReport fetch_run(const Address& address, const Context& local, const ProgressReport& progress) {
  if (is_mirror(local))
    fail(ErrorCode::invalid_argument,
         "the source and the destination are both mirrors; sync the run to a directory first, and from there "
         "to the other mirror");
  const Mirror mirror(local, address);
  std::uint64_t done = 0, total = 0;
  mirror.remote().tick = [&](std::uint64_t bytes) { progress(std::min(done + bytes, total), total); };
  const auto scan = mirror.scan();
  if (scan->is_empty()) fail(ErrorCode::not_found, "{} holds no run", address.text);
  create_directories(*local.fs, local.directory);
  const Lock writer = [&] {
    const Lock store = lock_store(local);
    return lock_writer(local);
  }();
  merge_from_mirror({local, mirror, is_own_mirror(local, address)}, *scan, Merge::follow);

  Catalog here(local);
  std::vector<const Item*> wanted;
  for (const Item& item : scan->catalog().items()) {
    const Item* twin = here.named(item.name());
    const bool is_here =
        twin && twin->is_sound() && item.is_sound() && *twin->entry.identity() == *item.entry.identity();
    if (!item.ours || !item.entry.is_committed() || is_here) continue;
    wanted.insert(wanted.begin(), &item);  // The newest comes first.
    total += item.entry.bytes;
  }
  SyncReport report;
  for (const Item* item : wanted) {
    try {
      if (!item->is_sound()) throw Error(ErrorCode::damaged, scan->catalog().problem_of(*item));
      download(local, mirror, *scan, *item, Download::checked);
      here.reload({item->name()});
      record_damage(here, item->name(), "");
      report.copied.push_back(item->name());
    } catch (const Error& error) {
      const bool is_pruned =
          !MirrorFiles{mirror.remote().list(item->name())}.has(item->name(), manifest_name);
      if (!is_pruned && error.code() != ErrorCode::damaged && error.code() != ErrorCode::invalid_state) throw;
      if (!is_pruned) report.errors.push_back(fmt::format("{}: {}", item->name(), error.what()));
    }
    done += item->entry.bytes;
  }
  return report;
}

}  // namespace

SyncReport sync_run(const Context& from, const Context& to, const ProgressReport& progress) {
  if (is_mirror(from)) return fetch_run(parse_address(from.directory), to, progress);
  return send_run(locate(from), parse_address(to.directory), progress);
}

std::vector<std::string> repair_from_mirror(const Context& context, bool dry_run,
                                            std::vector<std::string>& not_recovered) {
  const auto record = read_mirror_record(context);
  if (!record || record->is_copy || record->address.empty()) return {};
  Context quiet = context;
  quiet.log = Log::silent();  // A fault in the state has been reported already.
  Catalog catalog = catalog_for_reading(quiet);
  std::vector<std::string> damaged, replaced;
  for (const Item& item : catalog.items()) {
    const bool is_whole =
        item.entry.metrics_problem.empty() && verify_item(catalog, item).status == Status::ok;
    if (!is_whole && !item.unfinished) damaged.push_back(item.name());
  }
  if (damaged.empty()) return {};
  const Mirror mirror(context, parse_address(record->address));
  const auto scan = mirror.scan();
  for (const std::string& id : damaged) {
    try {
      const Item* copy = scan->catalog().named(id);
      if (!copy || !copy->is_sound()) fail(ErrorCode::damaged, "{} has no whole copy of it", record->address);
      if (dry_run) {
        replaced.push_back(id);
        continue;
      }
      for (const std::string& name : download(context, mirror, *scan, *copy, Download::checked))
        replaced.push_back(MirrorFiles::name_in(id, name));
      catalog.reload({id});
      record_damage(catalog, id, "");
      note_event(context, "repaired", id, "from the mirror");
    } catch (const Error& error) {
      if (error.code() != ErrorCode::damaged && error.code() != ErrorCode::invalid_state) throw;
      not_recovered.push_back(fmt::format("{} stays damaged: {}", id, error.what()));
    }
  }
  return replaced;
}

}  // namespace ckpt::internal
