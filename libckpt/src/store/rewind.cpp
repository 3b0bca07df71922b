#include "store/rewind.hpp"

#include <algorithm>
#include <utility>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "store/locks.hpp"
#include "store/logged_changes.hpp"

namespace ckpt::internal {
namespace {

const Item* numbered(const Catalog& catalog, std::int64_t sequence) {
  const auto found = std::ranges::find_if(catalog.items(), [&](const Item& it) {
    return it.ours && it.entry.manifest && it.sequence == sequence;
  });
  return found == catalog.items().end() ? nullptr : &*found;
}

// Returns the windows of the line as it was after `count` moves, when `head` was its newest checkpoint. A
// state that was rebuilt, or made for copied checkpoints, has them only in the manifests.
Windows windows_after(const std::vector<Move>& moves, std::size_t count, const Item* head) {
  const Move last = count > 0 ? moves[count - 1] : Move{};
  const bool is_later = head && head->entry.manifest && head->sequence >= last.first;
  return last.windows.empty() && is_later ? head->entry.manifest->windows : last.windows;
}

// Returns how many moves had been made when checkpoint `sequence` was last on the live line. For an undo, the
// search starts just before the rollback that is undone.
std::size_t moves_while_on_line(const std::vector<Move>& moves, std::int64_t sequence, bool undo) {
  std::size_t count = undo ? rollback_to_undo(moves).value_or(moves.size()) : moves.size();
  while (count > 0 && !Line(moves, count).contains(sequence)) --count;
  return count;
}

// A spike right after an earlier window is caused by the data that follows the window. So the weights at the
// window's step still count as good, however close to the spike they are.
std::int64_t last_good_step(const Catalog& catalog, const Spike& spike) {
  std::int64_t last = last_step_before(spike);
  for (const Window& it : live_windows(catalog)) last = it.step < spike.step ? std::max(last, it.step) : last;
  return last;
}

const SpikeRecord* due_rewind(const Catalog& catalog) {
  const std::vector<SpikeRecord>& spikes = catalog.state().spikes;
  const auto found = std::ranges::find_if(spikes, [](const SpikeRecord& it) { return it.is_rewind_due; });
  return found == spikes.end() ? nullptr : &*found;
}

// Release 0.1.0 recorded no window with a spike.
Window window_of(const Catalog& catalog, const SpikeRecord& record) {
  const std::int64_t step = record.spike.step;
  return record.window ? *record.window : window_for(catalog, plan_window(step, step, {}), {});
}

}  // namespace

Windows live_windows(const Catalog& catalog) {
  const auto head = std::find_if(catalog.items().rbegin(), catalog.items().rend(),
                                 [](const Item& it) { return it.live && it.entry.manifest; });
  const std::vector<Move>& moves = catalog.state().moves;
  return windows_after(moves, moves.size(), head == catalog.items().rend() ? nullptr : &*head);
}

Windows windows_of(const Catalog& catalog, const std::string& id) {
  const Item* item = catalog.named(id);
  if (!item || item == catalog.latest()) return live_windows(catalog);
  return item->entry.manifest ? item->entry.manifest->windows : Windows{};
}

// A checkpoint that comes back onto the live line brings the windows that the line had when it left.
Move move_to(const Catalog& catalog, std::int64_t sequence, bool undo) {
  Move move = catalog.move_to(sequence, undo);
  const std::vector<Move>& moves = catalog.state().moves;
  const std::size_t count = moves_while_on_line(moves, sequence, undo);
  move.windows = count == moves.size() ? live_windows(catalog)
                                       : windows_after(moves, count, numbered(catalog, sequence));
  return move;
}

// When an abandoned branch becomes live again, its spikes count again, and those of the later branches are
// marked as rolled back.
void add_move(StoreState& state, Move move) {
  const std::vector<Move>& moves = state.moves;
  const std::size_t count = moves_while_on_line(moves, move.parent, move.undo);
  for (SpikeRecord& it : state.spikes) {
    it.is_rewind_due = false;
    if (count < moves.size() && (count == 0 || it.time > moves[count - 1].time))
      it.rolled_back = it.time > moves[count].time;
  }
  state.moves.push_back(std::move(move));
}

Window window_for(const Catalog& catalog, const WindowSteps& plan, std::vector<Progress> known) {
  for (const Item& item : catalog.items()) {
    if (item.live && item.metadata() && is_resume_point(*item.metadata()))
      known.push_back(item.metadata()->at);
  }
  return locate_window(plan, std::move(known), live_windows(catalog));
}

GoodCheckpoint last_good_before(const Catalog& catalog, const Spike& spike) {
  return last_good_until(catalog, last_good_step(catalog, spike));
}

GoodCheckpoint checkpoint_before(const Catalog& catalog, const Spike& spike, const Window& window) {
  if (GoodCheckpoint last = last_good_until(catalog, window.step); last.sequence > 0) return last;
  std::int64_t limit = last_good_step(catalog, spike);
  GoodCheckpoint first;
  for (GoodCheckpoint it; (it = last_good_until(catalog, limit)).sequence > 0; limit = it.step - 1)
    first = it;
  return first;
}

RollbackTarget before_window_of_newest_spike(const Catalog& catalog) {
  const SpikeRecord& record = newest_spike_to_rewind(catalog);
  const Window window = window_of(catalog, record);
  RollbackTarget target =
      target_before(catalog, record.spike, checkpoint_before(catalog, record.spike, window));
  target.reason = describe_spike(record.spike);
  target.window = window;
  return target;
}

Window add_window(Move& move, const Window& window, const Item* target) {
  const Window added = target && target->metadata() ? starting_at(window, target->metadata()->at) : window;
  move.windows = with_window(std::move(move.windows), added);
  return *std::ranges::find_if(move.windows,
                               [&](const Window& it) { return added.to.batch() <= it.to.batch(); });
}

void note_rewind(const Context& context, const std::string& target, const Window& window,
                 const std::string& reason) {
  Json event = new_event(rewound_event, context.now());
  event["id"] = target;
  event["step"] = step_in_name(target).value_or(0);
  event["detail"] =
      fmt::format("{}; the run goes back to {}, and leaves out {}{}", reason, target, describe_data(window),
                  window.tries > 1 ? fmt::format(" (try {})", window.tries) : "");
  put_windows(event, {window});
  append_events(context, std::vector<Json>(1, event));
}

void check_due_rewind(const Catalog& catalog) {
  const SpikeRecord* record = due_rewind(catalog);
  if (!record)
    fail(ErrorCode::invalid_state,
         "the run has diverged, but can't rewind because state.json no longer has the record of the spike");
  const Window window = window_of(catalog, *record);
  const std::string id = last_good_before(catalog, record->spike).id;
  if (id.empty()) {
    fail(ErrorCode::invalid_state,
         "the run has diverged: {}, and {} has no good checkpoint from before that to rewind to",
         describe_spike(record->spike), catalog.context().directory.native());
  }
  if (window.tries <= most_tries) return;
  fail(ErrorCode::invalid_state,
       "the run has diverged again after {} rewinds: {}. Leaving out data does not help, so look for another "
       "cause, such as the learning rate. The last good checkpoint is {}, and `ckpt rollback` takes the run "
       "back there. To train on the skipped data after all, use `ckpt rollback --undo` once for each rewind, "
       "and then `ckpt rollback --before-spike`",
       window.tries - 1, describe_spike(record->spike), (catalog.context().directory / id).native());
}

bool make_due_rewind(Catalog& catalog) {
  if (!due_rewind(catalog)) return false;
  const Context& context = catalog.context();
  const Lock lock = lock_store(context);
  catalog.rescan();
  check_due_rewind(catalog);
  const SpikeRecord record = *due_rewind(catalog);
  const Window planned = window_of(catalog, record);
  const std::string id = checkpoint_before(catalog, record.spike, planned).id;
  const Item* target = catalog.named(id);
  if (!target || !target->metadata())
    fail(ErrorCode::io,
         "the run must rewind to {}, which is only in its mirror; start the trainer again when the mirror "
         "can be read",
         id);

  Move move = move_to(catalog, target->sequence, false);
  const Window window = add_window(move, planned, target);
  const auto abandoned = std::ranges::count_if(
      catalog.items(), [&](const Item& it) { return it.ours && it.live && it.sequence > move.parent; });
  StoreState state = catalog.state();
  add_move(state, std::move(move));
  for (SpikeRecord& it : state.spikes) it.rolled_back |= it.spike.step > target->entry.step;
  catalog.store_state(std::move(state));
  note_rollback(context, id, false, static_cast<std::size_t>(abandoned), 0);
  note_rewind(context, id, window, describe_spike(record.spike));
  context.log.warn("the run goes back to {}, and leaves out {}", id, describe_data(window));
  return true;
}

}  // namespace ckpt::internal
