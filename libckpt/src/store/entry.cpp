#include "store/entry.hpp"

#include <algorithm>
#include <cerrno>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "pipeline/data_files.hpp"
#include "store/logged_changes.hpp"
#include "store/removal.hpp"

namespace ckpt::internal {
namespace {

void count_bytes(Entry& entry, const std::optional<FileStatus>& status) {
  if (!status || status->type != FileType::regular) return;
  entry.bytes += status->size;
  entry.changed = std::max(entry.changed, status->modified);
  if (status->is_symlink) return;
  if (status->links == 1) entry.unshared_bytes += status->size;
  if (status->links > 1) entry.shared.push_back({status->inode, status->size, status->links});
}

void set_problem(Entry& entry, const Error& error) {
  entry.status = error.code() == ErrorCode::damaged ? Status::damaged : Status::unreadable;
  entry.unreadable_code = error.code();
  entry.problem = error.what();
}

void add_recorded_metrics(const Context& context, Entry& entry, Metrics& metrics) {
  const auto status = context.fs->status(context.directory / entry.name / metrics_name);
  if (!status) return;
  entry.has_recorded_metrics = true;
  count_bytes(entry, status);
  try {
    for (const auto& [name, value] : read_recorded_metrics(context, entry.name)) metrics[name] = value;
  } catch (const Error& error) {
    entry.metrics_problem = error.what();
  }
}

void read_committed(const Context& context, Entry& entry, const std::string& text) {
  const Path folder = context.directory / entry.name;
  Manifest& manifest =
      entry.manifest.emplace(with_context(manifest_name, [&] { return parse_manifest(text); }));
  entry.step = manifest.metadata.at.step;
  count_bytes(entry, context.fs->status(folder / manifest_name));
  for (const FileEntry& file : manifest.files) {
    const auto status = context.fs->status(folder / file.name);
    count_bytes(entry, status);
    if (entry.problem.empty()) entry.problem = size_problem(file, status);
  }
  if (!entry.problem.empty()) entry.status = Status::damaged;
  add_recorded_metrics(context, entry, manifest.metadata.metrics);
}

Marker marker_in(const Context& context, const Entry& entry, const std::vector<std::string>& names) {
  if (!shows_uncommitted(names)) return Marker::none;
  if (std::ranges::any_of(names, is_deletion_marker)) return Marker::deleting;
  // A run may have no log yet during its first save.
  const bool lacks_log =
      entry.origin && !entry.origin->parent.empty() && !context.fs->status(context.directory / events_name);
  return lacks_log || is_logged_as_saved(context, entry.name) ? Marker::doubtful : Marker::saving;
}

// Returns false if the folder is gone, or if neither an origin file nor its name marks it as a checkpoint's.
bool read_without_manifest(const Context& context, Entry& entry) {
  const Path folder = context.directory / entry.name;
  try {
    if (const auto text = read_file(*context.fs, folder / origin_name, limits::json_bytes)) {
      entry.origin = parse_origin(*text);
    }
  } catch (const Error&) {
    // Ignored: without a readable origin, the folder counts as not ours.
  }
  if (!entry.origin && !step_in_name(entry.name)) return false;
  if (entry.origin) entry.step = step_in_name(entry.origin->identity.id).value_or(entry.step);
  try {
    const std::vector<std::string> names = context.fs->list(folder);
    for (const std::string& name : names) {
      if (!is_checkpoint_file(name)) continue;
      count_bytes(entry, context.fs->status(folder / name));
      if (name != origin_name && !is_marker(name)) entry.has_data = true;
    }
    entry.marker = marker_in(context, entry, names);
  } catch (const SystemError& error) {
    if (error.number() == ENOENT) return false;
    set_problem(entry, error);
  }
  return true;
}

}  // namespace

const Identity* Entry::identity() const {
  if (manifest) return &manifest->identity;
  return origin ? &origin->identity : nullptr;
}

Metrics read_recorded_metrics(const Context& context, const std::string& name) {
  const auto text = read_file(*context.fs, context.directory / name / metrics_name, limits::json_bytes);
  return text ? with_context(metrics_name, [&] { return parse_metrics(*text); }) : Metrics{};
}

std::optional<Entry> load_entry(const Context& context, const std::string& name) {
  const Path folder = context.directory / name;
  const auto folder_status = context.fs->status(folder);
  if (!folder_status || folder_status->type != FileType::directory) return std::nullopt;
  const Entry blank{.name = name,
                    .step = step_in_name(name).value_or(0),
                    .is_symlink = folder_status->is_symlink,
                    .changed = folder_status->modified};

  Entry entry = blank;
  try {
    const auto text = read_file(*context.fs, folder / manifest_name, limits::json_bytes);
    if (text) read_committed(context, entry, *text);
    // A missing file is not damage if the manifest has gone too, because someone is then deleting the
    // checkpoint.
    if (!text || (entry.status != Status::ok && !context.fs->status(folder / manifest_name))) {
      entry = blank;
      entry.status = Status::incomplete;
      entry.problem = "it has no manifest";
    }
  } catch (const Error& error) {
    set_problem(entry, error);
  }
  if (!entry.manifest && !read_without_manifest(context, entry)) return std::nullopt;
  return entry;
}

}  // namespace ckpt::internal
