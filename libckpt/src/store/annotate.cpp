#include "store/annotate.hpp"

#include <set>
#include <utility>

#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"
#include "store/entry.hpp"
#include "store/locks.hpp"
#include "store/repair.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

// Reads the checkpoint again, and throws unless it is committed and readable. The caller holds the store
// lock, so that no pruner can delete the checkpoint afterwards.
const Item& reload_committed(Catalog& catalog, const std::string& name) {
  catalog.reload({name});
  const Item* item = catalog.named(name);
  if (!item) fail(ErrorCode::not_found, "{} has just been deleted", name);
  if (!item->entry.is_committed()) fail(ErrorCode::invalid_state, "{} is incomplete", name);
  if (item->status == Status::unreadable)
    fail(item->entry.unreadable_code, "{}: {}", name, item->entry.problem);
  return *item;
}

// Lists the checkpoint in state.json as one that has metrics, and drops the deleted ones from that list.
void note_scored(Catalog& catalog, std::int64_t sequence) {
  try {
    catalog.reload_state();
  } catch (const Error& error) {
    // A damaged state.json must not stop a trainer. The next prune reports the damage, and the event log
    // still shows that metrics were recorded.
    if (error.code() != ErrorCode::damaged) throw;
    return;
  }
  if (!catalog.has_state_file() || catalog.state().scored.contains(sequence)) return;
  std::set<std::int64_t> present;
  for (const Item& item : catalog.items()) present.insert(item.sequence);
  StoreState state = catalog.state();
  // A number above all that this catalog has seen belongs to a checkpoint that was saved since.
  std::erase_if(state.scored,
                [&](std::int64_t it) { return it < *present.rbegin() && !present.contains(it); });
  state.scored.insert(sequence);
  catalog.store_state(std::move(state));
}

}  // namespace

CheckpointInfo set_pinned(Catalog& catalog, const std::string& name, bool pinned) {
  const Lock lock = lock_store(catalog.context());
  rebuild_if_lost(catalog);
  // An outdated state is refused: updating its `pins_changed` would make a repair ignore the logged pins that
  // it lacks.
  const LoggedChanges log = read_pins_and_rollbacks(catalog.context());
  refuse_outdated_state(catalog, log);
  const Item& item = reload_committed(catalog, name);
  if (!item.ours)
    fail(ErrorCode::invalid_state,
         "{} can't be pinned or unpinned, because it is not this run's own (it may have been copied in or "
         "renamed); it is never pruned",
         name);
  // state.json is written even if nothing changes, because this may be the retry of a call whose fsync
  // failed.
  StoreState state = catalog.state();
  for (const Item* lost : lost_pins(catalog, log)) state.pins.insert(lost->sequence);
  state.pins_changed = catalog.context().now();
  state.pins.erase(item.sequence);
  if (pinned) state.pins.insert(item.sequence);
  catalog.store_state(std::move(state));
  note_event(catalog.context(), pinned ? "pinned" : "unpinned", name, "");
  return catalog.info(*catalog.named(name));
}

std::string describe_metrics(const Metrics& metrics) {
  std::string text;
  for (const auto& [metric, value] : metrics)
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", metric, value);
  return text;
}

CheckpointInfo record_metrics(Catalog& catalog, const std::string& name, const Metrics& metrics) {
  const Context& context = catalog.context();
  if (metrics.contains("")) fail(ErrorCode::invalid_argument, "a metric needs a name");
  const Lock lock = lock_store(context);
  if (!reload_committed(catalog, name).metadata())
    fail(ErrorCode::damaged, "{} has a damaged manifest", name);
  Metrics merged = metrics;
  try {
    merged.merge(read_recorded_metrics(context, name));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    context.log.warn("{}: {}; the metrics recorded earlier are lost", name, error.what());
  }
  replace_file(*context.fs, context.directory / name / metrics_name, encode_metrics(merged));
  if (const Item* item = catalog.named(name); item->ours) note_scored(catalog, item->sequence);
  note_event(context, "recorded", name, describe_metrics(metrics));
  return catalog.info(reload_committed(catalog, name));
}

}  // namespace ckpt::internal
