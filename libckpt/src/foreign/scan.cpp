#include "foreign/scan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "base/names.hpp"

namespace ckpt::internal {
namespace {

struct NamedEntry {
  std::string name;
  EntryType type;
  SeriesName read;
};

// A numbered folder may be a whole run, as dpo_iter2 is, with a final model and checkpoints of its own. The
// Trainer leaves its state there too, so only the names that it gives itself show a checkpoint.
bool is_run_of_its_own(const ForeignRun& run, const Path& path, const SeriesName& read) {
  FileSystem& fs = *run.context.fs;
  if (try_status(fs, path / policy_name) || try_status(fs, path / rollbacks_folder_name)) return true;
  const FolderLayout* layout = layout_of_entry(fs, path);
  if (!layout) return false;
  if (layout == &trainer_layout() && run.pattern.empty() && !(read.layout && read.layout->contents == layout))
    return true;
  return std::ranges::any_of(list_if_there(fs, path), [&](const std::string& name) {
    return recognize_name(name, EntryType::folder) && !may_hold_files_of(*layout, name) &&
           layout_of_entry(fs, path / name);
  });
}

std::vector<NamedEntry> named_entries(const ForeignRun& run, const Path& folder) {
  std::vector<NamedEntry> entries;
  for (std::string& name : run.context.fs->list(folder)) {
    auto as_file = run.recognize(name, EntryType::file), as_folder = run.recognize(name, EntryType::folder);
    const auto status = as_file || as_folder ? run.context.fs->status(folder / name) : std::nullopt;
    if (status && status->type == FileType::regular && as_file) {
      entries.push_back({std::move(name), EntryType::file, std::move(*as_file)});
    } else if (status && status->type == FileType::directory && as_folder &&
               !is_run_of_its_own(run, folder / name, *as_folder)) {
      entries.push_back({std::move(name), EntryType::folder, std::move(*as_folder)});
    }
  }
  // A pattern for files may also fit a folder of samples or scores beside them.
  if (!run.pattern.empty() && std::ranges::count(entries, EntryType::file, &NamedEntry::type) > 0)
    std::erase_if(entries, [](const NamedEntry& it) { return it.type == EntryType::folder; });
  // This also puts llm.c's DONE file before its model and state files.
  std::ranges::sort(entries, {},
                    [](const NamedEntry& it) { return std::tie(it.type, it.read.rank, it.name); });
  return entries;
}

// A folder without a tool's signs may be one that the tool has only begun, or one of samples or logs.
void settle_folder_layouts(const ForeignRun& run, std::vector<NamedItem>& found,
                           std::span<const std::size_t> unrecognized_folders) {
  std::map<std::string, const FolderLayout*> of_series;
  for (const NamedItem& it : found) {
    if (it.item.folder_layout) of_series[it.name.series] = it.item.folder_layout;
  }
  for (const std::size_t position : unrecognized_folders) {
    auto& [item, name] = found[position];
    item.folder_layout = of_series[name.series];
    if (!item.folder_layout && name.layout) item.folder_layout = name.layout->contents;
    if (!item.folder_layout && !run.pattern.empty()) item.folder_layout = &unknown_layout();
    if (!item.folder_layout) item.names.clear();
  }
  std::erase_if(found, [](const NamedItem& it) { return it.item.names.empty(); });
}

void mark_incomplete(ForeignItem& item, const std::string& part, const ForeignItem& fuller) {
  item.info.status = Status::incomplete;
  item.info.problem = fmt::format("it lacks {}, which {} has", part, fuller.info.id);
}

// Many tools write no file last, so a save that is under way or was cut short only looks smaller than the one
// before. A job that goes on with fewer ranks shows that by another checkpoint with the same parts.
void find_partial_checkpoints(std::span<ForeignItem> series) {
  const auto is_whole = [](const ForeignItem& it) {
    return it.may_lack_parts && it.info.status == Status::ok;
  };
  const ForeignItem* before = nullptr;
  for (auto item = series.begin(); item != series.end(); ++item) {
    if (!is_whole(*item)) continue;
    const auto has_same_parts = [&](const ForeignItem& it) {
      return is_whole(it) && it.parts == item->parts;
    };
    // A missing optimizer does not count, because the tool may save only the weights. In an unknown tool's
    // folder, only files of tensors are sure to belong to the checkpoint.
    const auto lacks = [&](const std::string& it) {
      const bool is_its_own = item->folder_layout != &unknown_layout() || stem_of(it) != it || item->ranks[0];
      return it != optimizer_part && is_its_own && !item->parts.contains(it);
    };
    const auto starts_lower = [&](const ForeignItem& it) {
      return it.ranks[0] && it.ranks[0] < item->ranks[0];
    };
    if (const auto fuller = std::ranges::find_if(series, starts_lower); fuller != series.end()) {
      mark_incomplete(*item, fmt::format("rank {}", fuller->ranks[0].value_or(0)), *fuller);
    } else if (before && std::ranges::any_of(before->parts, lacks) &&
               std::ranges::includes(before->parts, item->parts) &&
               std::none_of(item + 1, series.end(), has_same_parts)) {
      mark_incomplete(*item, *std::ranges::find_if(before->parts, lacks), *before);
    } else {
      before = &*item;
    }
  }
}

}  // namespace

ForeignItem unexamined_item(const Path& root, const Path& folder, const std::string& name) {
  ForeignItem item{.folder = folder, .names = {name}, .ranks = {std::nullopt}};
  item.info.path = folder / name;
  item.info.id = item.info.path.lexically_relative(root);
  item.info.live = folder == root;
  return item;
}

const FolderLayout* layout_of_entry(FileSystem& fs, const Path& path) {
  try {
    return layout_of_folder(fs.list(path));
  } catch (const SystemError&) {
    return nullptr;  // It is a file, has just been deleted, or is another user's.
  }
}

std::vector<NamedItem> group_entries(const ForeignRun& run, const Path& folder) {
  std::map<std::tuple<std::string, std::int64_t, std::int64_t, std::string>, std::vector<NamedEntry>> groups;
  for (NamedEntry& entry : named_entries(run, folder)) {
    const SeriesName& read = entry.read;
    auto& group = groups[{read.series, read.epoch.value_or(0), read.step, read.set}];
    // step-7 and step-007 are two checkpoints with the same number, and not two parts of one.
    const bool is_twin = !group.empty() && read.layout && read.layout->names.size() == 1 && !read.rank;
    (is_twin ? groups[{read.series, read.epoch.value_or(0), read.step, entry.name}] : group)
        .push_back(std::move(entry));
  }
  std::vector<NamedItem> found;
  std::vector<std::size_t> unrecognized_folders;
  for (const auto& [key, entries] : groups) {
    const SeriesName& read = entries[0].read;
    ForeignItem item =
        unexamined_item(run.context.directory, folder,
                        is_llmc(read.layout) ? fmt::format("model_{:08}.bin", read.step) : entries[0].name);
    item.name_layout = read.layout;
    item.info.series = read.series;
    item.names.clear();
    item.ranks.clear();
    for (const NamedEntry& entry : entries) {
      item.names.push_back(entry.name);
      item.ranks.push_back(entry.read.rank);
      if (entry.read.rank && !item.is_llmc()) item.parts.insert(fmt::format("rank {}", *entry.read.rank));
      // kohya may have deleted the weights and kept the folder, or the other way round.
      if (entry.type == EntryType::file && read.layout && read.layout->contents)
        item.parts.insert("its file of weights");
    }
    if (entries.back().type == EntryType::folder) {
      item.folder_layout = layout_of_entry(*run.context.fs, folder / entries.back().name);
      if (!item.folder_layout) unrecognized_folders.push_back(found.size());
    }
    found.push_back({std::move(item), read});
  }
  settle_folder_layouts(run, found, unrecognized_folders);
  return found;
}

std::vector<ForeignItem> scan_folder(const ForeignRun& run, const Path& folder,
                                     const std::function<bool(const ForeignItem&)>& is_wanted) {
  std::vector<ForeignItem> items;
  for (auto& [item, name] : group_entries(run, folder)) {
    if (is_wanted && !is_wanted(item)) continue;
    item.may_lack_parts =
        !item.is_llmc() && (name.rank || (item.is_folder() && item.folder_layout->may_lack_files));
    examine(*run.context.fs, item, name);
    items.push_back(std::move(item));
  }
  for (auto first = items.begin(); first != items.end();) {
    const auto end = std::find_if(
        first, items.end(), [&](const ForeignItem& it) { return it.info.series != first->info.series; });
    find_partial_checkpoints({first, end});
    first = end;
  }
  return items;
}

}  // namespace ckpt::internal
