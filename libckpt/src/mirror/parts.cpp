#include "mirror/parts.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/native/limits.hpp"
#include "mirror/link.hpp"
#include "store/annotate.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/prune_plan.hpp"

namespace ckpt::internal {
namespace {

using Place = MirroredCheckpoint::Place;

std::optional<std::string> part_text(const Context& context, const std::string& id, std::string_view name) {
  return read_file(*context.fs, parts_folder(context, id) / name, limits::json_bytes);
}

std::vector<std::string> part_ids(const Context& context) {
  return list_if_there(*context.fs, context.directory / parts_folder_name);
}

template <typename Parse>
auto parsed_if_whole(const std::optional<std::string>& text, Parse parse)
    -> std::optional<decltype(parse(*text))> {
  try {
    if (text) return parse(*text);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
  }
  return std::nullopt;
}

// The policy is applied to the uncommitted saves alone. That keeps at least those that it would keep among
// all checkpoints, and needs no contact with the mirror.
std::vector<std::string> passed_over(const Catalog& catalog) {
  std::vector<std::string> ids;
  try {
    const PrunePlan plan(catalog, read_policy(catalog.context()), false);
    for (const Item* item : plan.to_delete()) ids.push_back(item->name());
  } catch (const Error&) {
    // Ignored: the trainer warns of a fault in its policy, and nothing is passed over.
  }
  return ids;
}

}  // namespace

Metrics metrics_in(const std::optional<std::string>& text) {
  return parsed_if_whole(text, parse_metrics).value_or(Metrics{});
}

Metrics metrics_in(const MirrorFiles& files, const std::string& id) {
  const std::string* text = files.text(MirrorFiles::name_in(id, metrics_name));
  return text ? metrics_in(*text) : Metrics{};
}

Path parts_folder(const Context& context, const std::string& id) {
  return context.directory / parts_folder_name / id;
}

void begin_parts(const Context& context, const std::string& id, const std::string& origin) {
  create_directories(*context.fs, parts_folder(context, id), Owner::directory);
  replace_file(*context.fs, parts_folder(context, id) / origin_name, origin);
}

void finish_parts(const Context& context, const Manifest& manifest) {
  const std::string& id = manifest.identity.id;
  replace_file(*context.fs, parts_folder(context, id) / manifest_name, encode_manifest(manifest));
  const Lock lock = lock_store(context);
  update_mirror_record(context, [&](MirrorRecord& record) {
    record.checkpoints[id] = describe_for_record(id, manifest, Place::parts);
  });
}

std::map<std::string, Manifest> uncommitted_parts(const Context& context) {
  std::map<std::string, Manifest> found;
  for (const std::string& id : part_ids(context)) {
    if (auto manifest = parsed_if_whole(part_text(context, id, manifest_name), parse_manifest))
      found[id] = std::move(*manifest);
  }
  return found;
}

void note_parts_committed(const Context& context, const std::string& id) {
  remove_file_if_there(*context.fs, parts_folder(context, id) / manifest_name);
}

void pass_over_parts(const Context& context, const std::string& id) {
  remove_file_if_there(*context.fs, parts_folder(context, id) / manifest_name);
  const Lock lock = lock_store(context);
  update_mirror_record(context, [&](MirrorRecord& record) { record.checkpoints.erase(id); });
}

MirrorFiles with_uncommitted_parts(const Context& context, MirrorFiles files) {
  const MirrorRecord record = read_mirror_record(context).value_or(MirrorRecord{});
  for (const auto& [id, noted] : record.checkpoints) {
    const auto text = noted.place == Place::parts ? part_text(context, id, manifest_name) : std::nullopt;
    const auto manifest = parsed_if_whole(text, parse_manifest);
    if (!text || !manifest) continue;
    for (const FileEntry& file : manifest->files)
      files.listing[MirrorFiles::name_in(id, file.name)] = {file.size};
    for (const auto& [name, content] :
         {std::pair(manifest_name, text), {metrics_name, part_text(context, id, metrics_name)}}) {
      if (!content) continue;
      files.listing[MirrorFiles::name_in(id, name)] = {content->size()};
      files.texts[MirrorFiles::name_in(id, name)] = *content;
    }
  }
  return files;
}

PartsToKeep parts_to_keep(const Context& context, const Mirror& mirror) {
  const BothPlaces both(context, mirror, with_uncommitted_parts(context, {}));
  const Catalog& catalog = both.catalog;
  const StoreState& state = catalog.state();
  PartsToKeep keep{state.store, state.writers.empty() ? "" : state.writers.rbegin()->second};
  const std::vector<std::string> dropped = passed_over(catalog);
  for (const auto& [id, manifest] : uncommitted_parts(context)) {
    if (catalog.named(id) && std::ranges::count(dropped, id) == 0) keep.ids.push_back(id);
  }
  std::string newest;
  for (const MirroredCheckpoint& it : catalog.live_elsewhere()) {
    if (it.place != Place::mirror) continue;
    keep.last_committed = it.sequence;
    newest = it.id;
    if (part_text(context, it.id, metrics_name)) keep.ids.push_back(it.id);
  }
  // A save that was committed during this call may be in neither list.
  for (const auto& [id, it] : catalog.mirror().value_or(MirrorRecord{}).checkpoints) {
    if (it.place == Place::parts && std::ranges::count(dropped, id) == 0) keep.ids.push_back(id);
  }
  keep.ids.push_back(newest);
  if (catalog.mirror()) keep.ids.push_back(catalog.mirror()->sending);
  return keep;
}

void remove_other_parts(const Context& context, const PartsToKeep& keep) {
  for (const std::string& id : part_ids(context)) {
    if (std::ranges::count(keep.ids, id) > 0) continue;
    const auto origin = parsed_if_whole(part_text(context, id, origin_name), parse_origin);
    if (!origin || origin->identity.store != keep.store) continue;
    if (origin->identity.writer != keep.writer && origin->identity.sequence > keep.last_committed) continue;
    // The origin goes last, so that what a crash leaves is still known.
    for (const std::string& name : list_if_there(*context.fs, parts_folder(context, id))) {
      if (name != origin_name) remove_file_if_there(*context.fs, parts_folder(context, id) / name);
    }
    remove_tree(*context.fs, parts_folder(context, id));
  }
}

bool record_elsewhere(const Catalog& local, std::int64_t step, const Metrics& metrics) {
  const Context& context = local.context();
  const std::vector<MirroredCheckpoint> line = local.live_elsewhere();
  const auto found =
      std::find_if(line.rbegin(), line.rend(), [&](const MirroredCheckpoint& it) { return it.step == step; });
  if (found == line.rend()) return false;
  const Lock lock = lock_store(context);
  Metrics merged = metrics;
  merged.merge(metrics_in(part_text(context, found->id, metrics_name)));
  create_directories(*context.fs, parts_folder(context, found->id), Owner::directory);
  replace_file(*context.fs, parts_folder(context, found->id) / metrics_name, encode_metrics(merged));
  note_event(context, "recorded", found->id, describe_metrics(metrics));
  return true;
}

Texts waiting_metrics(const Context& context) {
  Texts texts;
  for (const std::string& id : part_ids(context)) {
    if (auto text = part_text(context, id, metrics_name)) texts[id] = std::move(*text);
  }
  return texts;
}

void note_metrics_sent(const Context& context, const std::string& id, const std::string& text) {
  const Lock lock = lock_store(context);
  if (part_text(context, id, metrics_name) != text) return;
  const Path folder = parts_folder(context, id);
  remove_file_if_there(*context.fs, folder / metrics_name);
  if (list_if_there(*context.fs, folder).empty()) remove_tree(*context.fs, folder);
}

}  // namespace ckpt::internal
