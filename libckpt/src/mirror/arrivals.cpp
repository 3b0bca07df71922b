#include "mirror/arrivals.hpp"

#include <unordered_map>

#include "mirror/parts.hpp"
#include "store/membership.hpp"

namespace ckpt::internal {
namespace {

using Place = MirroredCheckpoint::Place;

void note(MirrorRecord& record, const Catalog& local, const MirrorScan& scan, bool takes_all) {
  std::unordered_map<std::string_view, const Item*> here;
  for (const Item& item : local.items()) {
    if (item.ours) here[item.name()] = &item;
  }
  std::map<std::string, MirroredCheckpoint> noted;
  for (const Item& item : scan.catalog().items()) {
    const auto& manifest = item.entry.manifest;
    if (!manifest || !item.is_sound() || !belongs_to(local.state(), item.entry)) continue;
    const auto twin = here.find(item.name());
    const bool is_known = twin != here.end() ? *twin->second->entry.identity() == manifest->identity
                                             : takes_all || record.find(manifest->identity, item.name());
    if (is_known) noted[item.name()] = describe_for_record(item.name(), *manifest, Place::mirror);
  }
  for (const auto& [id, manifest] : uncommitted_parts(local.context())) {
    const bool is_known = takes_all || record.find(manifest.identity, id);
    if (is_known && belongs_to(local.state(), {.name = id, .manifest = manifest}))
      noted.emplace(id, describe_for_record(id, manifest, Place::parts));
  }
  for (auto [id, it] : record.checkpoints) {
    it.place = Place::pruned;
    if (here.contains(id) && !scan.files().has(id, manifest_name)) noted.emplace(id, it);
  }
  record.checkpoints = std::move(noted);
}

}  // namespace

void note_owner(MirrorRecord& record, const MirrorScan& scan) {
  record.owner = scan.owner();
  record.state = scan.is_empty() ? std::nullopt : std::optional(scan.owner_state());
  record.policy = scan.owner_policy().value_or(Settings{});
}

void note_arrivals(MirrorRecord& record, const Catalog& local, const MirrorScan& scan) {
  note(record, local, scan, false);
}

void note_all_arrivals(MirrorRecord& record, const Catalog& local, const MirrorScan& scan) {
  note(record, local, scan, true);
}

std::vector<std::string> not_arrived(const Catalog& local) {
  std::vector<std::string> ids;
  const MirrorRecord& record = local.mirror().value_or(MirrorRecord{});
  for (const Item& item : local.items()) {
    if (item.ours && item.is_sound() && !record.find(*item.entry.identity(), item.name()))
      ids.push_back(item.name());
  }
  for (const auto& [id, manifest] : uncommitted_parts(local.context())) {
    const MirroredCheckpoint* noted = record.find(manifest.identity, id);
    if (noted && noted->place == Place::parts) ids.push_back(id);
  }
  return ids;
}

}  // namespace ckpt::internal
