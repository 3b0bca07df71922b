#include "foreign/redirect.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <utility>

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

// detectron2's pointer ends up at model_final.pth, which is in no series.
std::optional<ForeignItem> later_file_named_by(const Context& context, const Pointer& pointer,
                                               std::span<const ForeignItem> items,
                                               const ForeignItem& target) {
  const Path name = Path(trim(pointer.text)).filename();
  const auto status = file_named_by(context, pointer.text);
  if (!status || status->modified < target.modified || name.extension() != target.info.path.extension() ||
      !named_by(pointer.text, items).empty())
    return std::nullopt;
  return ForeignItem{.info = {.path = context.directory / name}};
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

std::vector<Redirection> redirections_to(const Context& context, std::span<const ForeignItem> items,
                                         const ForeignItem& target) {
  const auto is_later = [&](std::size_t position) {
    const ForeignItem& item = items[position];
    return item.info.live && item.info.series == target.info.series && item.place > target.place;
  };
  std::vector<Redirection> redirections;
  for (const Pointer& pointer : pointers_and_links(context, target.info.series)) {
    const std::optional<ForeignItem> unnumbered = later_file_named_by(context, pointer, items, target);
    const ForeignItem* named =
        unnumbered ? &*unnumbered : sole_target(context, pointer, items, target.info.series);
    if (auto text = named ? redirected(pointer, *named, target) : std::nullopt) {
      if (*text != pointer.text) redirections.push_back({pointer, std::move(*text)});
    } else if (!pointer.problem.empty()) {
      context.log.warn("{} stays as it is: {}", pointer.name, pointer.problem);
    } else if (std::ranges::any_of(named_by(pointer.text, items), is_later)) {
      context.log.warn("{} stays as it is, although it names a checkpoint after {}", pointer.name,
                       target.info.id);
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
