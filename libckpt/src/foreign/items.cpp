#include "foreign/items.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>

#include "base/names.hpp"
#include "foreign/contents.hpp"
#include "foreign/folders.hpp"
#include "foreign/pattern.hpp"
#include "foreign/pointers.hpp"
#include "foreign/scan.hpp"
#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

// Keeps each checkpoint that a symbolic link points to, from the run's folder or from inside another
// checkpoint. Links are matched by the name of their target, so a link that a rollback has left dangling
// still counts.
void keep_link_targets(const Context& context, std::vector<ForeignItem>& items) {
  FileSystem& fs = *context.fs;
  const Path root = fs.resolve(context.directory);
  std::map<std::string, std::string> links;
  const auto follow = [&](const Path& link) {
    const Path target = fs.read_link(context.directory / link);
    const Path inside =
        target.empty() ? Path() : fs.resolve(root / link.parent_path() / target).lexically_relative(root);
    if (!inside.empty() && (!link.has_parent_path() || *inside.begin() != *link.begin()))
      links[*inside.begin()] = link;
  };
  for (const std::string& name : fs.list(context.directory)) follow(name);
  for (const ForeignItem& item : items) {
    for (const std::string& name : item.links) follow(name);
  }
  for (ForeignItem& item : items) {
    for (const std::string& name : item.names) {
      if (links.contains(name)) item.kept_because = links[name] + " links to it";
    }
  }
}

void keep_trainers_best(std::vector<ForeignItem>& items) {
  std::map<Path, const ForeignItem*> newest;  // For each folder, the newest checkpoint that names a best.
  for (const ForeignItem& item : items) {
    if (!item.best.empty()) newest[item.folder] = &item;
  }
  for (ForeignItem& item : items)
    item.is_trainers_best = newest.contains(item.folder) && newest[item.folder]->best.back() == item.names[0];
  for (const auto& [folder, item] : newest) keep_best_named_by(*item, items);
}

void pin_what_is_named(const Context& context, std::vector<ForeignItem>& items) {
  keep_link_targets(context, items);
  keep_trainers_best(items);
  for (const Pointer& pointer : read_pointers(context)) {
    for (const std::size_t position : named_by(pointer.text, items)) items[position].keep(pointer.naming());
  }
  for (ForeignItem& item : items) item.info.pinned = !item.kept_because.empty();
}

ForeignFile open_with_warnings(const Context& context, const ForeignItem& item) {
  if (item.info.status != Status::ok) fail(item.problem_code, "{}: {}", item.info.id, item.info.problem);
  ForeignFile file = with_context(item.info.id, [&] { return open_files_of(*context.fs, item); });
  for (const std::string& warning : file.warnings) context.log.warn("{}: {}", item.info.id, warning);
  if (item.is_folder()) file.config = {};
  return file;
}

}  // namespace

Candidate ForeignItem::to_candidate(const Retention& policy) const {
  return {.step = info.step,
          .timestamp = modified,
          .bytes = info.bytes,
          .good = info.metadata->finite,
          .pinned = !kept_because.empty(),
          .abandoned_at = abandoned_at,
          .score = score_of(*info.metadata, policy)};
}

Context ForeignRun::home() const {
  const Path real = context.fs->resolve(context.directory);
  Context beside = context;
  beside.directory = real.parent_path() / fmt::format("{}{}", home_prefix, real.filename().native());
  if (try_status(*context.fs, beside.directory)) return beside;
  const std::vector<std::string> names = context.fs->list(context.directory);
  const auto is_accelerates = [&](const std::string& name) {
    return match_pattern(name, "checkpoint_{step}") &&
           layout_of_entry(*context.fs, context.directory / name) == &accelerate_layout();
  };
  const bool has_own_files =
      std::ranges::count(names, policy_name) + std::ranges::count(names, rollbacks_folder_name) > 0;
  return !has_own_files && std::ranges::any_of(names, is_accelerates) ? beside : context;
}

Context ForeignRun::created_home() const {
  Context made = home();
  if (made.directory != context.directory)
    create_directory_if_missing(*context.fs, made.directory, Owner::directory);
  return made;
}

std::optional<SeriesName> ForeignRun::recognize(std::string_view name, EntryType type) const {
  std::optional<SeriesName> usual = recognize_name(name, type, [&](std::string_view other) {
    return try_status(*context.fs, context.directory / other).has_value();
  });
  if (pattern.empty()) return usual;
  std::optional<SeriesName> matched = recognize_by_pattern(name, type, pattern);
  if (matched && usual) matched->metrics = std::move(usual->metrics);
  return matched;
}

std::vector<ForeignItem> ForeignRun::items() const {
  std::vector<ForeignItem> items = scan_folder(*this, context.directory);
  for (const RollbackRecord& record : rollbacks()) {
    std::vector<ForeignItem> moved =
        scan_folder(record.pattern.empty() ? *this : ForeignRun{context, record.pattern}, record.folder);
    for (const std::string& name : record.names) {
      const auto status =
          is_latest_of(name, record.series) ? context.fs->status(record.folder / name) : std::nullopt;
      if (!status || status->is_symlink) continue;
      ForeignItem& latest = moved.emplace_back(unexamined_item(context.directory, record.folder, name));
      latest.info.series = record.series;
      if (status->type == FileType::directory)
        latest.folder_layout = layout_of_entry(*context.fs, latest.info.path);
      examine(*context.fs, latest, std::nullopt);
    }
    for (ForeignItem& item : moved) items.emplace_back(std::move(item)).abandoned_at = record.time;
  }
  pin_what_is_named(context, items);
  return items;
}

std::vector<ForeignItem> ForeignRun::partners() const {
  if (pattern.empty()) return {};
  const auto is_ours = [&](const std::string& name) { return match_pattern(name, pattern).has_value(); };
  const ForeignRun usual{context, ""};
  std::set<std::string> ours;
  for (const NamedItem& it : group_entries(usual, context.directory)) {
    if (std::ranges::any_of(it.item.names, is_ours)) ours.insert(without_rank(it.name.series));
  }
  std::vector<ForeignItem> found = scan_folder(usual, context.directory, [&](const ForeignItem& it) {
    return std::ranges::none_of(it.names, is_ours) &&
           (is_companion(pattern) || is_companion(it.info.series) ||
            ours.contains(without_rank(it.info.series)));
  });
  pin_what_is_named(context, found);
  return found;
}

ForeignItem ForeignRun::item_named(const std::string& name) const {
  const auto has_name = [&](const ForeignItem& it) { return std::ranges::count(it.names, name) > 0; };
  const auto is_alone_or_llmc = [&](const ForeignItem& it) {
    return has_name(it) && (it.names.size() == 1 || it.is_llmc());
  };
  std::vector<ForeignItem> found = scan_folder(*this, context.directory, is_alone_or_llmc);
  // The finished files of an unfinished checkpoint can still be read one by one.
  if (!found.empty() &&
      (found[0].info.status == Status::ok || !(found[0].is_llmc() || found[0].folder_layout)))
    return std::move(found[0]);
  ForeignItem item = unexamined_item(context.directory, context.directory, name);
  const auto status = context.fs->status(item.info.path);
  const bool is_folder = status && status->type == FileType::directory;
  if (is_folder) {
    const FolderLayout* layout = layout_of_entry(*context.fs, item.info.path);
    item.folder_layout = layout ? layout
                         : found.empty() || is_model_folder(*context.fs, item.info.path)
                             ? &trainer_layout()
                             : found[0].folder_layout;
  }
  const auto named = recognize(name, is_folder ? EntryType::folder : EntryType::file);
  examine(*context.fs, item, named);
  if (named && found.empty() && !is_folder) item.info.series = named->series;
  return item;
}

std::shared_ptr<Contents> ForeignRun::open(const ForeignItem& item) const {
  return contents_of(open_with_warnings(context, item), item.info);
}

CheckpointInfo ForeignRun::verify(const ForeignItem& item) const {
  CheckpointInfo info = item.info;
  if (info.status != Status::ok) return info;
  try {
    ForeignFile file = open_with_warnings(context, item);
    // If checksums do not cover the tensors, reading them at least shows that the disk returns every byte.
    const bool reads_tensors = file.is_checked_by_reading || file.checked_bytes < info.tensor_bytes;
    const auto contents = contents_of(std::move(file), info);
    contents->check([](std::uint64_t) {});
    Bytes buffer;
    for_each_leaf(
        reads_tensors ? contents->state() : Map{}, "", [&](const std::string& /*path*/, const Value& leaf) {
          if (const auto* tensor = leaf.get_if<SavedTensor>())
            stream_tensor(*tensor, std::bind_front(&Contents::read, contents), buffer, [](ByteSpan) {});
        });
  } catch (const Error& error) {
    info.status = error.code() == ErrorCode::damaged ? Status::damaged : Status::unreadable;
    info.problem = error.what();
  }
  return info;
}

void keep_best_named_by(const ForeignItem& newest, std::span<ForeignItem> items) {
  for (ForeignItem& item : items) {
    if (item.info.live && std::ranges::count(newest.best, item.names[0]) > 0)
      item.keep("its trainer names it as the best");
  }
}

}  // namespace ckpt::internal
