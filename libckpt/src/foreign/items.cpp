#include "foreign/items.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>

#include "foreign/contents.hpp"
#include "foreign/pointers.hpp"
#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

ForeignItem unexamined_item(const Path& root, const Path& folder, const std::string& name) {
  ForeignItem item{.folder = folder, .names = {name}};
  item.info.path = folder / name;
  item.info.id = item.info.path.lexically_relative(root);
  item.info.live = folder == root;
  return item;
}

// Returns the checkpoints in `folder`. If `is_wanted` is given, it opens and returns just those that it
// accepts.
std::vector<ForeignItem> scan_folder(const ForeignRun& run, const Path& folder,
                                     const std::function<bool(const ForeignItem&)>& is_wanted = {}) {
  FileSystem& fs = *run.context.fs;
  std::vector<std::string> names = fs.list(folder);
  std::ranges::sort(names);  // This puts llm.c's DONE file before its model and state files.
  std::map<std::tuple<std::string, std::int64_t, std::int64_t, std::string>,
           std::pair<ForeignItem, SeriesName>>
      found;
  for (const std::string& name : names) {
    const auto named = run.recognize(name);
    const auto status = named ? fs.status(folder / name) : std::nullopt;
    if (!status ||
        status->type != (named->layout == Layout::hugging_face ? FileType::directory : FileType::regular))
      continue;
    const std::string main_name =
        named->layout == Layout::llmc ? fmt::format("model_{:08}.bin", named->step) : name;
    const auto [place, is_new] =
        found.try_emplace({named->series, named->epoch.value_or(0), named->step, main_name},
                          unexamined_item(run.context.directory, folder, main_name), *named);
    ForeignItem& item = place->second.first;
    if (is_new) item.names.clear();
    item.names.push_back(name);
    item.layout = named->layout;
    item.info.series = named->series;
  }
  std::vector<ForeignItem> items;
  for (auto& [key, entry] : found) {
    ForeignItem& item = entry.first;
    if (is_wanted && !is_wanted(item)) continue;
    examine(fs, item, entry.second);
    items.push_back(std::move(item));
  }
  return items;
}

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
    if (!inside.empty() && *inside.begin() != link.parent_path()) links[*inside.begin()] = link;
  };
  for (const std::string& name : fs.list(context.directory)) follow(name);
  for (const ForeignItem& item : items) {
    for (const std::string& name : item.links) follow(Path(item.names[0]) / name);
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

std::optional<SeriesName> ForeignRun::recognize(std::string_view name) const {
  std::optional<SeriesName> usual = recognize_name(name);
  if (pattern.empty()) return usual;
  std::optional<SeriesName> matched = match_pattern(name, pattern);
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
      examine(*context.fs, latest, std::nullopt);
    }
    for (ForeignItem& item : moved) items.emplace_back(std::move(item)).abandoned_at = record.time;
  }
  pin_what_is_named(context, items);
  return items;
}

std::vector<ForeignItem> ForeignRun::partners() const {
  if (pattern.empty()) return {};
  std::set<std::string> ours;
  for (const std::string& name : context.fs->list(context.directory)) {
    if (const auto usual = recognize_name(name); usual && recognize(name))
      ours.insert(without_rank(usual->series));
  }
  std::vector<ForeignItem> found = scan_folder({context, ""}, context.directory, [&](const ForeignItem& it) {
    return !recognize(it.names[0]) && (is_companion(pattern) || is_companion(it.info.series) ||
                                       ours.contains(without_rank(it.info.series)));
  });
  pin_what_is_named(context, found);
  return found;
}

ForeignItem ForeignRun::item_named(const std::string& name) const {
  const auto has_name = [&](const ForeignItem& it) { return std::ranges::count(it.names, name) > 0; };
  std::vector<ForeignItem> found =
      recognize(name) ? scan_folder(*this, context.directory, has_name) : std::vector<ForeignItem>();
  const bool is_whole = !found.empty() && found[0].info.status == Status::ok;
  if (is_whole || (!found.empty() && found[0].layout == Layout::file)) return std::move(found[0]);
  // The finished files of an unfinished checkpoint can still be read one by one.
  ForeignItem item = unexamined_item(context.directory, context.directory, name);
  const auto status = context.fs->status(item.info.path);
  if (status && status->type == FileType::directory) item.layout = Layout::hugging_face;
  examine(*context.fs, item, recognize(name));
  return item;
}

std::shared_ptr<Contents> ForeignRun::open(const ForeignItem& item) const {
  if (item.info.status != Status::ok) fail(item.problem_code, "{}: {}", item.info.id, item.info.problem);
  ForeignFile file = with_context(item.info.id, [&] { return open_files_of(*context.fs, item); });
  for (const std::string& warning : file.warnings) context.log.warn("{}: {}", item.info.id, warning);
  if (item.layout == Layout::hugging_face) file.config = {};
  return contents_of(std::move(file), item.info);
}

CheckpointInfo ForeignRun::verify(const ForeignItem& item) const {
  CheckpointInfo info = item.info;
  if (info.status != Status::ok) return info;
  try {
    const auto contents = open(item);
    contents->check([](std::uint64_t) {});
    // If checksums do not cover the tensors, reading them at least shows that the disk returns every byte.
    Bytes buffer;
    for_each_leaf(contents->bytes_to_check() < info.tensor_bytes ? contents->state() : Map{}, "",
                  [&](const std::string& /*path*/, const Value& leaf) {
                    if (const auto* tensor = leaf.get_if<SavedTensor>())
                      stream_tensor(*tensor, std::bind_front(&Contents::read, contents), buffer,
                                    [](ByteSpan) {});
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

bool has_foreign_names(FileSystem& fs, const Path& folder) {
  return std::ranges::any_of(fs.list(folder),
                             [](const std::string& name) { return recognize_name(name).has_value(); });
}

}  // namespace ckpt::internal
