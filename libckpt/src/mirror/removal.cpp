#include "mirror/removal.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "mirror/data_file.hpp"
#include "store/policy_file.hpp"
#include "store/prune_plan.hpp"
#include "store/removal.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t smallest_multipart_upload = std::uint64_t{5} << 20;

// A Remote may write a file under a longer name first, which stays if it is killed.
bool is_half_written(std::string_view name) {
  const bool is_temporary = name.ends_with(".partial") || name.ends_with(".tmp");
  const std::string_view stem = name.substr(0, name.rfind('.', name.rfind('.') - 1));
  return is_temporary && !is_marker(name) && (is_checkpoint_file(stem) || stem.ends_with(".json"));
}

std::optional<Manifest> manifest_in(const MirrorFiles& files, const std::string& name) {
  try {
    if (const std::string* text = files.text(name)) return parse_manifest(*text);
  } catch (const Error&) {
    // Ignored: it is damaged, or is a marker that came with a copy of a local run, where markers are empty.
  }
  return std::nullopt;
}

// Gathers the files of folders to clear. The markers go last, so that a later try still has its proof.
struct FolderCleanup {
  void add(const MirrorFiles& files, const std::string& folder) {
    for (const std::string& name : files.names_in(folder)) {
      if (name != manifest_name && (is_checkpoint_file(name) || is_half_written(name)))
        (is_marker(name) ? markers : contents).push_back(MirrorFiles::name_in(folder, name));
    }
  }

  void run(Remote& remote) const {
    remote.remove(contents);
    remote.remove(markers);
  }

  std::vector<std::string> contents;
  std::vector<std::string> markers;
};

bool has_marker(const MirrorFiles& files, const std::string& folder, bool (*is_of_kind)(std::string_view)) {
  return !files.has(folder, manifest_name) && std::ranges::any_of(files.names_in(folder), is_of_kind);
}

// A marker without a manifest in it may have come with a copy of a local run that is still under way.
bool is_abandoned_upload(const MirrorFiles& files, const std::string& folder) {
  const std::vector<std::string> names = files.names_in(folder);
  return std::ranges::all_of(names, is_marker) || std::ranges::any_of(names, [&](const std::string& it) {
           return is_marker(it) && manifest_in(files, MirrorFiles::name_in(folder, it));
         });
}

bool has_all_files(const MirrorFiles& files, const std::string& folder,
                   const std::optional<Manifest>& manifest) {
  return manifest &&
         std::ranges::all_of(manifest->files, [&](const FileEntry& it) { return files.has(folder, it); });
}

// A deletion that was cut short is finished, unless a pin or a rollback had come just before it and all files
// are still there. The manifest is then restored. Returns whether any manifest was restored or removed.
bool finish_deletions(const Mirror& mirror, const MirrorScan& scan) {
  const MirrorFiles& files = scan.files();
  const StoreState& state = scan.catalog().state();
  FolderCleanup cleanup;
  Texts restored;
  std::vector<std::string> manifests;
  for (const std::string& folder : files.folders()) {
    const std::vector<std::string> names = files.names_in(folder);
    const auto found = std::ranges::find_if(names, is_deletion_marker);
    if (found == names.end()) continue;
    const std::string marker = MirrorFiles::name_in(folder, *found),
                      name = MirrorFiles::name_in(folder, manifest_name);
    const std::optional<Manifest> manifest = manifest_in(files, files.has(name) ? name : marker);
    const bool is_complete = has_all_files(files, folder, manifest);
    const std::int64_t sequence = manifest ? manifest->identity.sequence : 0;
    const bool is_needed =
        state.pins.contains(sequence) || (!state.moves.empty() && state.moves.back().parent == sequence);
    if (files.has(name) && (is_complete || !manifest)) continue;
    if (is_complete && is_needed) {
      restored[name] = files.texts.at(marker);
    } else {
      // A manifest is there if it was restored while another process cleared the folder.
      if (files.has(name)) manifests.push_back(name);
      cleanup.add(files, folder);
    }
  }
  mirror.put_texts(restored);
  mirror.remote().remove(manifests);
  cleanup.run(mirror.remote());
  return !restored.empty() || !manifests.empty();
}

// A command writes its record and then looks for the checkpoint's manifest. This deletes the manifests and
// then looks for new records. So at least one of the two sees the other, with no lock. Returns false, with
// the manifests put back, if the mirror has changed since the scan.
bool remove_checkpoints(const Mirror& mirror, const MirrorFiles& files,
                        const std::vector<const Item*>& items) {
  Texts markers;
  std::vector<std::string> manifest_names;
  FolderCleanup cleanup;
  for (const Item* item : items) {
    const std::string* text =
        files.text(manifest_names.emplace_back(MirrorFiles::name_in(item->name(), manifest_name)));
    markers[cleanup.markers.emplace_back(new_deletion_marker(item->name()))] = text ? *text : "";
    cleanup.add(files, item->name());
  }
  mirror.put_texts(markers);
  mirror.remote().remove(manifest_names);
  const MirrorFiles now{mirror.remote().list("")};
  const std::string records(records_folder_name);
  if (std::ranges::all_of(now.names_in(records),
                          [&](const std::string& it) { return files.has(records, it); })) {
    if (std::ranges::any_of(manifest_names, [&](const std::string& it) { return now.has(it); })) return false;
    cleanup.run(mirror.remote());
    return true;
  }
  Texts restored;
  for (const Item* item : items) {
    const std::string name = MirrorFiles::name_in(item->name(), manifest_name);
    if (has_all_files(now, item->name(), item->entry.manifest)) restored[name] = files.texts.at(name);
  }
  mirror.put_texts(restored);
  return false;
}

// Folders with a marker are not left to the plan, because only the owner knows whether an upload is under
// way.
std::vector<const Item*> items_to_delete(const PrunePlan& plan, const MirrorFiles& files) {
  std::vector<const Item*> items = plan.to_delete();
  std::erase_if(items, [&](const Item* it) { return has_marker(files, it->name(), is_marker); });
  return items;
}

// Returns a checkpoint that the plan's deletions rely on, and that has to be read first.
const Item* to_check(const PrunePlan& plan, const std::vector<const Item*>& to_delete,
                     const std::set<std::string>& checked) {
  for (const Item* item : to_delete) {
    if (item->status != item->entry.status && !checked.contains(item->name())) return item;
  }
  const Item* survivor = plan.sole_survivor();
  return survivor && !checked.contains(survivor->name()) ? survivor : nullptr;
}

PruneReport report_on(const Catalog& catalog, const PrunePlan& plan,
                      const std::vector<const Item*>& to_delete) {
  PruneReport report{.warnings = plan.warnings()};
  const std::set<const Item*> deleted(to_delete.begin(), to_delete.end());
  for (const Item& item : catalog.items()) {
    const bool keep = !deleted.contains(&item);
    const bool is_upload = keep && !item.entry.is_committed() && item.entry.marker != Marker::none;
    report.decisions.push_back(
        {catalog.info(item), keep, is_upload ? "it may be on its way" : plan.reason(item)});
    report.freed_bytes += keep ? 0 : item.entry.bytes;
    if (item.status == Status::unreadable) report.errors.push_back(item.name() + ": " + item.entry.problem);
  }
  return report;
}

}  // namespace

// The top bit is cleared, so that the name is never that of a deletion's marker.
std::string upload_marker(const std::string& folder, const Identity& identity) {
  const std::string text =
      fmt::format("{} {} {} {}", identity.id, identity.store, identity.sequence, identity.writer);
  return fmt::format("{}/{}.{}.tmp", folder, manifest_name, to_hex(checksum_of(bytes_of(text)) >> 1U));
}

void abort_uploads(const Mirror& mirror, const MirrorFiles& files, const std::string& folder) {
  for (const std::string& name : files.names_in(folder)) {
    const auto manifest =
        is_marker(name) ? manifest_in(files, MirrorFiles::name_in(folder, name)) : std::nullopt;
    for (const FileEntry& file : manifest.value_or(Manifest{}).files) {
      if (file.size >= smallest_multipart_upload && !files.has(folder, file))
        mirror.remote().abort_upload(MirrorFiles::name_in(folder, file.name));
    }
  }
}

void clear_after_uploads(const Mirror& mirror, const MirrorFiles& files,
                         const std::set<std::string>& to_resume) {
  FolderCleanup cleanup;
  cleanup.markers = claim_names(files.listing);
  if (!cleanup.markers.empty()) cleanup.markers.pop_back();
  for (const std::string& folder : files.folders()) {
    if (to_resume.contains(folder) || has_marker(files, folder, is_deletion_marker)) continue;
    if (has_marker(files, folder, is_marker)) {
      if (!is_abandoned_upload(files, folder)) continue;
      abort_uploads(mirror, files, folder);
      cleanup.add(files, folder);
      continue;
    }
    for (const std::string& name : files.names_in(folder)) {
      const bool has_served =
          is_marker(name) &&
          has_all_files(files, folder, manifest_in(files, MirrorFiles::name_in(folder, manifest_name)));
      if (step_in_name(folder) && (has_served || (is_half_written(name) && !name.starts_with(metrics_name))))
        cleanup.markers.push_back(MirrorFiles::name_in(folder, name));
    }
  }
  cleanup.run(mirror.remote());
}

bool check_and_record(const Mirror& mirror, MirrorScan& scan, const Item& item) {
  Change change{.kind = Change::Kind::damage, .id = item.name(), .sequence = item.sequence};
  try {
    check_in_mirror(mirror, item);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    change.problem = error.what();
    mirror.outside().log.warn("{} is damaged in the mirror {}: {}", item.name(), mirror.address().text,
                              change.problem);
  }
  const bool is_whole = change.problem.empty();
  if (is_whole != item.is_sound()) mirror.publish(scan, std::move(change));
  return is_whole;
}

PruneReport prune_mirror(const Mirror& mirror, std::shared_ptr<MirrorScan> scan,
                         const std::function<std::shared_ptr<MirrorScan>()>& scan_again,
                         const PruneOptions& options, std::set<std::string>& checked) {
  constexpr int attempts = 10;
  for (int attempt = 1;; scan = scan_again()) {
    if (!options.dry_run && finish_deletions(mirror, *scan) && ++attempt <= attempts) continue;
    const Catalog& catalog = scan->catalog();
    const PrunePlan plan(catalog, overridden(read_policy(scan->context()), options.overrides), false);
    const std::vector<const Item*> to_delete = items_to_delete(plan, scan->files());
    if (to_delete.empty()) return report_on(catalog, plan, to_delete);
    if (const std::string missing = missing_for_prune(catalog); !missing.empty()) {
      PruneReport report = report_on(catalog, PrunePlan(catalog, {}, false), {});
      report.warnings = {"nothing is pruned, because " + missing};
      return report;
    }
    if (options.dry_run) return report_on(catalog, plan, to_delete);
    if (const Item* item = to_check(plan, to_delete, checked)) {
      std::string name = item->name();
      check_and_record(mirror, *scan, *item);
      checked.insert(std::move(name));
    } else if (remove_checkpoints(mirror, scan->files(), to_delete)) {
      return report_on(catalog, plan, to_delete);
    } else if (++attempt > attempts) {
      fail(ErrorCode::busy,
           "the mirror {} kept changing during the prune, so nothing was deleted; try again later",
           mirror.address().text);
    }
  }
}

}  // namespace ckpt::internal
