#include "store/rollback.hpp"

#include "formats/fail.hpp"
#include "pipeline/parallel.hpp"
#include "store/locks.hpp"
#include "store/names.hpp"
#include "store/open_checkpoint.hpp"
#include "store/refs.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

// Holds both locks, in the order that all others take them.
struct Exclusive {
  Exclusive(const Context& context, bool dry_run) {
    if (!dry_run || context.fs->status(context.directory / store_lock_name)) store = lock_store(context);
    writer = lock_writer(context, !dry_run);
  }

  Lock store;
  Lock writer;
};

RollbackReport move_line(Catalog& catalog, const Item& target, bool undo, bool dry_run) {
  const Context& context = catalog.context();
  StoreState state = catalog.state();
  state.moves.push_back(catalog.move_to(target.sequence, undo));
  const Line line(state.moves);
  RollbackReport report{.latest = catalog.info(target)};
  report.latest.live = true;
  for (const Item& item : catalog.items()) {
    if (!item.ours || !item.entry.is_committed() || item.live == line.contains(item.sequence)) continue;
    (item.live ? report.abandoned : report.revived).emplace_back(catalog.info(item)).live = !item.live;
  }
  if (dry_run) return report;
  // Written even if nothing moves: this may be the retry of a call whose fsync failed.
  if (report.abandoned.empty() && report.revived.empty() && !undo) state.moves.pop_back();
  catalog.store_state(std::move(state));
  note_event(context, undo ? "rollback undone" : "rolled back", report.latest.id,
             fmt::format("{} off the line, {} back on it", report.abandoned.size(), report.revived.size()));
  return report;
}

}  // namespace

RollbackReport rollback(const Context& context, std::string_view ref, bool dry_run) {
  Catalog before(context);
  const Item& chosen = resolve(before, ref);
  const std::string name = chosen.name();
  {
    const Exclusive probe(context, true);
  }  // refuse before the long read, not only after it

  const OpenCheckpoint held = with_context("can't roll back to " + name, [&] {
    OpenCheckpoint checkpoint(before, chosen, worker_count());
    if (!chosen.ours)
      fail(ErrorCode::invalid_state, "it was copied in from elsewhere; resume it in a directory of its own");
    checkpoint.reader.verify();
    return checkpoint;
  });
  if (const Metadata& metadata = *chosen.metadata(); !metadata.finite || !metadata.suspect.empty()) {
    context.log.warn("{} {}, so resume will pass over it", name,
                     metadata.finite ? "is marked suspect" : "holds NaN");
  }
  if (!dry_run) record_damage(before, name, "");

  const Exclusive exclusive(context, dry_run);
  Catalog catalog(context);
  return move_line(catalog, resolve(catalog, name), false, dry_run);
}

RollbackReport undo_rollback(const Context& context, bool dry_run) {
  const Exclusive exclusive(context, dry_run);
  Catalog catalog(context);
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
  const bool is_gone = !head || (after.contains(head->sequence) && head->sequence != moves[*position].left);
  if (is_gone)
    fail(ErrorCode::not_found, "the rollback can't be undone: the checkpoints that it set aside are gone");
  return move_line(catalog, *head, true, dry_run);
}

}  // namespace ckpt::internal
