#include "store/verify.hpp"

#include <cstdint>
#include <utility>

#include "base/parallel.hpp"
#include "events/events.hpp"
#include "store/locks.hpp"
#include "store/open_checkpoint.hpp"

namespace ckpt::internal {

void record_damage(Catalog& catalog, const std::string& name, const std::string& problem) {
  const Context& context = catalog.context();
  const Item* item = catalog.named(name);
  // Damage that every scan finds, such as a missing file, needs no record.
  if (!item || item->entry.status != Status::ok) return;
  const bool ours = item->ours;
  const std::int64_t sequence = item->sequence;
  const bool on_record = catalog.state().damage.contains(sequence);
  if (!problem.empty() || !item->is_sound()) catalog.remember_damage(name, problem);
  // A new state.json would hide that the real one is missing.
  if (!ours || !catalog.has_state_file() || on_record == !problem.empty()) return;
  try {
    const Lock lock = lock_store(context);
    catalog.reload_state();
    StoreState state = catalog.state();
    state.damage.erase(sequence);
    if (!problem.empty()) state.damage[sequence] = problem.substr(0, 1000);
    catalog.store_state(std::move(state));
    note_event(context, problem.empty() ? "repaired" : "damaged", name, problem);
  } catch (const Error& error) {
    context.log.warn("the result of checking {} could not be recorded in state.json: {}", name, error.what());
  }
}

CheckpointInfo verify_item(const Catalog& catalog, const Item& item) {
  CheckpointInfo info = catalog.info(item);
  try {
    OpenCheckpoint(catalog, item, worker_count()).reader.verify();
    info.status = Status::ok;
    info.problem.clear();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::not_found) throw;
    if (info.status == Status::incomplete) return info;
    info.status = error.code() == ErrorCode::damaged ? Status::damaged : Status::unreadable;
    info.problem = error.what();
  }
  return info;
}

CheckpointInfo verify_and_record(Catalog& catalog, const Item& item) {
  CheckpointInfo info = verify_item(catalog, item);
  const std::string metrics_problem = item.entry.metrics_problem;
  if (info.status != Status::unreadable) record_damage(catalog, info.id, info.problem);
  // Damaged metrics are reported but not recorded, because the saved state is whole and a resume needs
  // nothing else.
  if (info.status == Status::ok && !metrics_problem.empty()) {
    info.status = Status::damaged;
    info.problem = metrics_problem;
  }
  return info;
}

std::vector<CheckpointInfo> verify_with_linked(Catalog& catalog, const Item& item) {
  std::vector<Item> linked;  // These are copies, because recording damage changes the catalog.
  for (const Item& other : catalog.items()) {
    DiskUse use;
    use.add(item.entry.shared);
    if (&other != &item && use.add(other.entry.shared) > 0) linked.push_back(other);
  }
  std::vector<CheckpointInfo> infos{verify_and_record(catalog, item)};
  if (infos[0].status != Status::damaged) return infos;
  for (const Item& other : linked) {
    try {
      CheckpointInfo info = verify_and_record(catalog, other);
      if (info.status == Status::damaged) infos.push_back(std::move(info));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;  // It was pruned after the scan.
    }
  }
  return infos;
}

}  // namespace ckpt::internal
