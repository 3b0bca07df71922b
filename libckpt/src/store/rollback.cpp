#include "store/rollback.hpp"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "store/lineage.hpp"
#include "store/open_checkpoint.hpp"
#include "store/repair.hpp"
#include "store/resolve.hpp"
#include "store/rewind.hpp"
#include "store/safe_removal.hpp"
#include "store/state_check.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

RollbackReport move_line(Catalog& catalog, const Item& target, bool undo, bool dry_run,
                         const RollbackTarget& wanted = {}) {
  const Context& context = catalog.context();
  StoreState state = catalog.state();
  Move move = move_to(catalog, target.sequence, undo);
  const auto window = wanted.window ? std::optional(add_window(move, *wanted.window, &target)) : std::nullopt;
  const bool changes_data = move.windows != live_windows(catalog);
  add_move(state, std::move(move));
  const Line line(state.moves);
  RollbackReport report{.latest = catalog.info(target)};
  report.latest.live = true;
  report.reason = wanted.reason + (window ? "; the run leaves out " + describe_data(*window) : "");
  for (const Item& item : catalog.items()) {
    if (!item.ours || !item.entry.is_committed() || item.live == line.contains(item.sequence)) continue;
    std::vector<CheckpointInfo>& changed = item.live ? report.abandoned : report.revived;
    changed.emplace_back(catalog.info(item)).live = !item.live;
  }
  if (dry_run) return report;
  // state.json is written even if nothing moves, because this may be the retry of a call whose fsync failed.
  if (report.abandoned.empty() && report.revived.empty() && !undo && !changes_data) state.moves.pop_back();
  catalog.store_state(std::move(state));
  note_rollback(context, report.latest.id, undo, report.abandoned.size(), report.revived.size());
  if (window && changes_data) note_rewind(context, report.latest.id, *window, wanted.reason);
  return report;
}

// The checkpoint is returned open, so that no pruner deletes it before the rollback has happened.
OpenCheckpoint hold_target(const Context& context, std::string_view ref, bool dry_run) {
  Catalog catalog(context);
  const Item& chosen = resolve(catalog, ref);
  const std::string name = chosen.name();
  {
    // A running trainer is reported before the long read, and not only after it.
    const RemovalLocks probe(context, Locking::probe_store_and_writer);
  }
  OpenCheckpoint held = with_context("can't roll back to " + name, [&] {
    OpenCheckpoint checkpoint(catalog, chosen, worker_count());
    if (!chosen.ours)
      fail(ErrorCode::invalid_state, "it was copied in from elsewhere; resume it in a directory of its own");
    checkpoint.reader.verify();
    return checkpoint;
  });
  if (const Metadata& metadata = *chosen.metadata(); !is_finite_and_trusted(metadata)) {
    context.log.warn("{} {}, so resume will pass over it", name,
                     metadata.finite ? "is marked suspect" : "holds NaN");
  }
  if (!dry_run) record_damage(catalog, name, "");
  return held;
}

}  // namespace

RollbackReport rollback(const Context& context, std::string_view ref, bool dry_run) {
  return rollback(context, RollbackTarget{std::string(ref), ""}, dry_run);
}

RollbackReport rollback(const Context& context, const RollbackTarget& wanted, bool dry_run) {
  std::optional<Catalog> catalog;
  const auto hold = [&] { return hold_target(context, wanted.id, dry_run); };
  const auto check_again = [&](const OpenCheckpoint& held) {
    catalog.emplace(context);
    if (!dry_run) rebuild_if_lost(*catalog);
    check_state_is_current(*catalog);
    return &resolve(*catalog, held.info.id);
  };
  const auto remove = [&](const Item* target) {
    return move_line(*catalog, *target, false, dry_run, wanted);
  };
  return remove_safely(context, locking_against_trainer(dry_run), hold, check_again, remove);
}

RollbackReport undo_rollback(const Context& context, bool dry_run) {
  const RemovalLocks locks(context, locking_against_trainer(dry_run));
  Catalog catalog(context);
  check_state_is_current(catalog);
  const std::vector<Move>& moves = catalog.state().moves;
  const auto position = rollback_to_undo(moves);
  if (!position) fail(ErrorCode::invalid_state, "{} has no rollback to undo", context.directory.native());

  const Line before(moves, *position);
  const Line after(moves, *position + 1);
  const Item* head = nullptr;
  for (const Item& item : catalog.items()) {
    if (item.ours && item.is_sound() && item.sequence < moves[*position].first &&
        before.contains(item.sequence))
      head = &item;
  }
  const bool is_gone =
      !head || (after.contains(head->sequence) && head->sequence != moves[*position].previous_latest);
  if (is_gone)
    fail(ErrorCode::not_found, "the rollback can't be undone: the checkpoints that it abandoned are gone");
  return move_line(catalog, *head, true, dry_run);
}

}  // namespace ckpt::internal
