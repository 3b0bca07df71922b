#include "store/open_checkpoint.hpp"

#include "formats/fail.hpp"
#include "pipeline/parallel.hpp"
#include "store/locks.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::seconds deletion_patience{60};

Lock hold(const Context& context, const Entry& entry) {
  if (entry.status == Status::incomplete)
    fail(ErrorCode::invalid_state, "it is incomplete: {}", entry.problem);
  if (entry.status == Status::unreadable) throw Error(entry.unreadable_code, entry.problem);
  if (!entry.manifest) throw Error(ErrorCode::damaged, entry.problem);
  const Path manifest = context.directory / entry.name / manifest_name;
  Lock lock = take_lock(*context.fs, manifest, LockMode::shared, false, deletion_patience);
  if (!lock) fail(ErrorCode::busy, "another process is deleting it");
  return lock;
}

CheckpointFiles open_held(const Context& context, const Entry& entry) {
  // It may have been deleted, and its name even used again, before we got the lock.
  const auto check_still_there = [&] {
    const auto now = load_entry(context, entry.name);
    if (now && now->status == Status::unreadable) throw Error(now->unreadable_code, now->problem);
    if (!now || !now->is_committed() || (now->manifest && now->manifest->identity != *entry.identity())) {
      fail(ErrorCode::not_found, "it has just been deleted");
    }
  };
  check_still_there();
  try {
    return open_files(*context.fs, context.directory / entry.name, entry.manifest.value_or(Manifest{}));
  } catch (const Error&) {
    check_still_there();  // for file systems without locks
    throw;
  }
}

}  // namespace

OpenCheckpoint::OpenCheckpoint(const Catalog& catalog, const Item& item, std::size_t workers)
    : Contents(catalog.info(item)),
      lock(hold(catalog.context(), item.entry)),
      reader(open_held(catalog.context(), item.entry), workers) {}

void record_damage(Catalog& catalog, const std::string& name, const std::string& problem) {
  const Context& context = catalog.context();
  const Item* item = catalog.named(name);
  if (!item || item->entry.status != Status::ok) return;  // what a look at the files shows needs no record
  const bool ours = item->ours;
  const std::int64_t sequence = item->sequence;
  const bool on_record = catalog.state().damage.contains(sequence);
  if (!problem.empty()) catalog.remember_damage(name, problem);
  if (!ours || on_record == !problem.empty()) return;
  try {
    const Lock lock = lock_store(context);
    catalog.reload_state();
    StoreState state = catalog.state();
    state.damage.erase(sequence);
    if (!problem.empty()) state.damage[sequence] = problem.substr(0, 1000);
    catalog.store_state(std::move(state));
    note_event(context, problem.empty() ? "repaired" : "damaged", name, problem);
  } catch (const Error& error) {
    context.log.warn("what was found in {} could not be put on record: {}", name, error.what());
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

}  // namespace ckpt::internal
