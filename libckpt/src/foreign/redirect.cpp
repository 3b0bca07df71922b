#include "foreign/redirect.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <utility>

#include "foreign/pattern.hpp"
#include "foreign/scan.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

// Returns the checkpoint of `series` that the pointer names, if it names no other. A number may name one in
// each series, and a tag such as global_step500 may be the name of a folder that is no checkpoint of ours.
const ForeignItem* sole_target(const Context& context, const Pointer& pointer,
                               std::span<const ForeignItem> items, const std::string& series) {
  std::vector<std::size_t> named = named_by(pointer.text, items);
  // Beside a tool's own series, one such as iter_{step}_converted is the user's, and no tool resumes from it.
  const auto is_tools = [&](std::size_t it) { return items[it].name_layout != nullptr; };
  if (std::ranges::any_of(named, is_tools)) std::erase_if(named, std::not_fn(is_tools));
  const auto is_of_series = [&](std::size_t it) { return items[it].info.series == series; };
  if (named.empty() || !std::ranges::all_of(named, is_of_series)) return nullptr;
  const ForeignItem& item = items[named.back()];
  if (item.info.live && named.size() > 1) return nullptr;
  const Path entry = Path(trim(pointer.text)).filename();
  const bool names_other_entry = !entry.empty() && std::ranges::count(item.names, entry.native()) == 0 &&
                                 try_status(*context.fs, context.directory / entry);
  return names_other_entry ? nullptr : &item;
}

// A link such as last.ckpt is left out, because a rollback puts a copy in its place.
std::vector<Pointer> pointers_and_links(const Context& context, const std::string& series) {
  std::vector<Pointer> all = read_pointers(context);
  for (Pointer& link : read_resume_links(context)) {
    const Path target = context.fs->resolve(context.directory / link.text);
    const bool is_local = target.parent_path() == context.fs->resolve(context.directory);
    if (is_local && !is_latest_of(link.name, series) &&
        std::ranges::count(all, link.name, &Pointer::name) == 0)
      all.push_back(std::move(link));
  }
  return all;
}

// Returns the file in the run's folder whose name or path is the pointer's whole text.
std::optional<FileStatus> file_named_by(const Context& context, std::string_view text) {
  const Path name = Path(trim(text)).filename();
  const auto status = name.empty() ? std::nullopt : try_status(*context.fs, context.directory / name);
  return status && status->type == FileType::regular ? status : std::nullopt;
}

// Makes up a checkpoint for a pointer that names none of `items`, and should still follow the rollback. Its
// checkpoint may have been deleted by hand. detectron2's ends up at model_final.pth, which is in no series.
std::optional<ForeignItem> stand_in_for(const ForeignRun& run, const Pointer& pointer,
                                        const ForeignItem& target) {
  std::string_view text = trim(pointer.text);
  const std::string name = Path(text).filename();
  ForeignItem item = unexamined_item(run.context.directory, run.context.directory, name);
  if (const auto status = file_named_by(run.context, pointer.text)) {
    const bool is_later =
        status->modified >= target.modified && Path(name).extension() == target.info.path.extension();
    return is_later ? std::optional(item) : std::nullopt;
  }
  const auto named = run.recognize(name, target.is_folder() ? EntryType::folder : EntryType::file);
  if (named && named->series == target.info.series) {
    item.ranks[0] = named->rank;
    return item;
  }
  const std::optional<std::int64_t> step = take_count(text);
  if (!step || !text.empty() || !target.name_layout || !target.is_folder()) return std::nullopt;
  return ForeignItem{.info = {.path = target.info.path, .step = *step}};
}

}  // namespace

void Redirection::apply(const Context& context) const {
  FileSystem& fs = *context.fs;
  const Path path = context.directory / pointer.name;
  if (new_text == pointer.text) return;
  if (!pointer.is_link) return replace_file(fs, path, new_text);
  const Path temporary = context.directory / fmt::format(".{}.tmp", random_hex());
  fs.symlink(new_text, temporary);
  fs.rename(temporary, path);
  sync_directory(fs, context.directory);
}

std::vector<Redirection> redirections_to(const ForeignRun& run, std::span<const ForeignItem> items,
                                         const ForeignItem& target) {
  const Context& context = run.context;
  const auto is_later = [&](std::size_t position) {
    const ForeignItem& item = items[position];
    return item.info.live && item.info.series == target.info.series && item.place > target.place;
  };
  std::vector<Redirection> redirections;
  for (const Pointer& pointer : pointers_and_links(context, target.info.series)) {
    // The numbers in a dangling link may be those of another checkpoint's epoch.
    const bool dangles = pointer.is_link && !try_status(*context.fs, context.directory / pointer.text);
    const bool names_none = dangles || (pointer.problem.empty() && named_by(pointer.text, items).empty());
    const std::optional<ForeignItem> stand_in =
        names_none ? stand_in_for(run, pointer, target) : std::nullopt;
    const ForeignItem* named =
        stand_in ? &*stand_in : sole_target(context, pointer, items, target.info.series);
    if (auto text = named ? redirected(pointer, *named, target) : std::nullopt) {
      if (*text != pointer.text) redirections.push_back({pointer, std::move(*text)});
    } else if (!pointer.problem.empty()) {
      context.log.warn("{} stays as it is: {}", pointer.name, pointer.problem);
    } else if (names_none && is_resumed_from(pointer) && run.pattern.empty()) {
      context.log.warn(
          "{} stays as it is, although it names none of the checkpoints; check it before you restart the "
          "trainer",
          pointer.name);
    } else if (std::ranges::any_of(named_by(pointer.text, items), is_later)) {
      context.log.warn(
          "{} stays as it is, although it names a checkpoint after {}; edit it if your trainer resumes from "
          "it",
          pointer.name, target.info.id);
    }
  }
  return redirections;
}

void restore_pointers(const ForeignRun& run, const RollbackRecord& record) {
  const std::vector<Pointer> pointers = pointers_and_links(run.context, record.series);
  if (pointers.empty()) return;
  const std::vector<ForeignItem> items = run.items();
  const auto newest = std::find_if(items.rbegin(), items.rend(), [&](const ForeignItem& it) {
    return it.info.live && it.info.status == Status::ok && it.info.series == record.series;
  });
  const auto is_live = [&](std::size_t position) { return items[position].info.live; };
  for (const Pointer& pointer : pointers) {
    const auto earlier = record.pointers.find(pointer.name);
    const bool was_rewritten = earlier != record.pointers.end();
    if (was_rewritten && (std::ranges::any_of(named_by(earlier->second, items), is_live) ||
                          file_named_by(run.context, earlier->second))) {
      Redirection{pointer, earlier->second}.apply(run.context);
      continue;
    }
    const ForeignItem* named = sole_target(run.context, pointer, items, record.series);
    if (!named || newest == items.rend() || (named->info.live && !was_rewritten)) continue;
    if (const auto text = redirected(pointer, *named, *newest))
      Redirection{pointer, *text}.apply(run.context);
  }
}

}  // namespace ckpt::internal
