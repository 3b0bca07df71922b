#include "mirror/eviction.hpp"

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/native/limits.hpp"
#include "mirror/parts.hpp"
#include "mirror/removal.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/removal.hpp"

namespace ckpt::internal {
namespace {

// Returns the oldest checkpoint that may be evicted, or null.
const Item* next_to_evict(const Catalog& local, const MirrorScan& scan, const std::set<std::string>& tried) {
  std::int64_t to_keep = read_policy(local.context()).keep_local.value_or(0);
  const Item* oldest = nullptr;
  if (to_keep == 0) return nullptr;
  for (auto item = local.items().rbegin(); item != local.items().rend(); ++item) {
    if (!item->is_removable() || !item->entry.is_committed()) continue;
    if (item->live && item->is_sound() && to_keep-- > 0) continue;
    if (item->mirrored && !tried.contains(item->name()) && scan.whole(item->name(), *item->entry.identity()))
      oldest = &*item;
  }
  return oldest;
}

bool has_metrics_of(const MirrorScan& scan, const Context& local, const std::string& id) {
  const Metrics there = metrics_in(scan.files(), id);
  Metrics merged = metrics_in(read_file(*local.fs, local.directory / id / metrics_name, limits::json_bytes));
  merged.merge(Metrics(there));
  return encode_metrics(merged) == encode_metrics(there);
}

}  // namespace

bool evict_one(const Link& link, MirrorScan& scan, std::set<std::string>& tried) {
  const Context& context = link.local;
  Catalog local(context);
  const Item* item = link.is_recorded ? next_to_evict(local, scan, tried) : nullptr;
  if (!item) return false;
  const std::string id = item->name();
  const std::set<std::string> tried_before = tried;
  tried.insert(id);
  if (!check_and_record(link.mirror, scan, *scan.whole(id, *item->entry.identity()))) return true;

  // The read took a while. A rollback may have made this one the newest, or metrics may have come.
  const Lock lock = lock_store(context);
  local.rescan();
  item = next_to_evict(local, scan, tried_before);
  if (item && item->name() == id && has_metrics_of(scan, context, id) && remove_checkpoint(context, id))
    note_event(context, "evicted", id, "it has been checked in the mirror");
  return true;
}

}  // namespace ckpt::internal
