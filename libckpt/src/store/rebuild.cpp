#include "store/rebuild.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "base/names.hpp"
#include "health/windows.hpp"
#include "store/membership.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

std::int64_t sequence_of(const Item* item) { return item->entry.identity()->sequence; }

class Rebuilder {
 public:
  Rebuilder(const Catalog& catalog, const std::optional<StoreState>& old)
      : catalog_(catalog),
        log_(read_all_changes(catalog.context())),
        has_old_(old.has_value()),
        result_{old.value_or(StoreState{})} {}

  Rebuilt run() && {
    if (!has_old_) state().store = most_likely_store();
    find_own_checkpoints();
    replay_rollbacks();
    restore_pins();
    for (const Item* item : own_) {
      if (item->entry.has_recorded_metrics || log_.scored.contains(item->name()))
        state().scored.insert(sequence_of(item));
    }
    if (!has_old_)
      result_.not_recovered.emplace_back(
          "the record of loss spikes and of damage is lost; `ckpt verify` finds the damage again");
    return std::move(result_);
  }

 private:
  StoreState& state() { return result_.state; }

  std::optional<Timestamp> logged_save(const Item& item) const {
    const auto found = log_.saved.find(item.name());
    return found != log_.saved.end() && concerns(&item, found->second) ? std::optional(found->second)
                                                                       : std::nullopt;
  }

  // Folders of other stores may have been copied in, so the log decides, and then the number of folders.
  std::string most_likely_store() const {
    std::map<std::string, std::pair<int, int>> votes;
    std::set<std::string> earlier;
    for (const Item& item : catalog_.items()) {
      if (!item.entry.identity()) continue;
      auto& [logged, all] = votes[item.entry.identity()->store];
      logged += logged_save(item) ? 1 : 0;
      ++all;
      if (const auto& manifest = item.entry.manifest)
        earlier.insert(manifest->earlier_stores.begin(), manifest->earlier_stores.end());
    }
    for (const std::string& store : earlier) votes.erase(store);
    if (votes.empty()) return random_hex();
    return std::ranges::max_element(votes, {}, [](const auto& it) { return it.second; })->first;
  }

  // A copy of the run that went on elsewhere has the same store id. Its checkpoints are told apart by a
  // writer that is unknown here, and a number that is taken or lies beyond those of the known writers.
  void find_own_checkpoints() {
    const auto last_writer = read_writer(catalog_.context());
    std::set<std::string> known_writers, earlier_stores;
    if (last_writer) known_writers.insert(last_writer->token);
    std::vector<const Item*> same_store;
    for (const Item& item : catalog_.items()) {
      const Identity* identity = item.entry.identity();
      if (!identity || identity->store != state().store || identity->id != item.name()) continue;
      same_store.push_back(&item);
      if (logged_save(item) || belongs_to(state(), item.entry) ||
          is_saved_here_since(catalog_, state(), item))
        known_writers.insert(identity->writer);
      if (const auto& manifest = item.entry.manifest)
        earlier_stores.insert(manifest->earlier_stores.begin(), manifest->earlier_stores.end());
    }
    std::map<std::int64_t, const Item*> by_sequence;
    for (const Item* item : same_store) {
      if (known_writers.contains(item->entry.identity()->writer))
        by_sequence.emplace(sequence_of(item), item);
    }
    // The log may be as old as the state, so a checkpoint that continues the newest one is ours too.
    std::ranges::sort(same_store, {}, sequence_of);
    const bool trusts_all = by_sequence.empty();
    for (const Item* item : same_store) {
      const Item* newest = by_sequence.empty() ? nullptr : by_sequence.rbegin()->second;
      const bool continues = newest && item->entry.manifest && item->entry.manifest->parent == newest->name();
      if (trusts_all || continues || sequence_of(item) < sequence_of(newest))
        by_sequence.emplace(sequence_of(item), item);
    }
    for (const auto& [sequence, item] : by_sequence) {
      if (!belongs_to(state(), item->entry)) state().writers[sequence] = item->entry.identity()->writer;
    }

    for (const Item& item : catalog_.items()) {
      const Identity* identity = item.entry.identity();
      const bool is_earlier = identity && earlier_stores.contains(identity->store) && !by_sequence.empty() &&
                              identity->sequence < by_sequence.begin()->first;
      if (is_earlier && !has_old_) state().adopted[item.name()] = *identity;
      if (item.entry.is_committed() && identity && belongs_to(state(), item.entry)) own_.push_back(&item);
    }
    std::ranges::sort(own_, {}, sequence_of);
  }

  // Returns the newest live checkpoint before number `first` whose step is at most `step`, or 0.
  std::int64_t head_before(std::int64_t first, std::int64_t step = std::numeric_limits<std::int64_t>::max()) {
    const Line line(state().moves);
    const auto found = std::find_if(own_.rbegin(), own_.rend(), [&](const Item* it) {
      return sequence_of(it) < first && it->entry.step <= step && line.contains(sequence_of(it));
    });
    return found == own_.rend() ? 0 : sequence_of(*found);
  }

  // Makes the checkpoints from number `first` on continue from the one with that id. If that has been pruned,
  // its step shows where on the live line it stood, and `may_be_elsewhere` says that it may have been on
  // another.
  void move_to(const std::string& id, std::int64_t first, Timestamp time, bool undo, bool may_be_elsewhere) {
    const auto target = std::ranges::find_if(
        own_, [&](const Item* it) { return it->name() == id && sequence_of(it) < first; });
    const auto step = step_in_name(id);
    if (target == own_.end() && !step) return;
    const std::int64_t parent = target != own_.end() ? sequence_of(*target) : head_before(first, *step);
    const std::int64_t head = head_before(first);
    if (parent == head) return;
    const bool has_manifest = target != own_.end() && (*target)->entry.manifest;
    // A rollback along the line keeps its windows, and one onto another branch takes that branch's.
    if (has_manifest && (undo || !Line(state().moves).contains(parent)))
      windows_ = (*target)->entry.manifest->windows;
    state().moves.push_back({first, parent, head, undo, time, windows_});
    has_guessed_line_ |= target == own_.end() && may_be_elsewhere;
  }

  // Adds a rewind's window to the move of its rollback. A rollback that abandoned nothing has not been
  // replayed, so its move is made here.
  void leave_out(const Window& window, std::int64_t first, Timestamp time) {
    std::vector<Move>& moves = state().moves;
    if (moves.empty() || moves.back().first != first)
      moves.push_back({first, head_before(first), head_before(first), false, time});
    moves.back().windows = windows_ = with_window(windows_, window);
  }

  // Merges the logged rollbacks with the saves in the order of their times, and checks the result against
  // each checkpoint's parent.
  void replay_rollbacks() {
    const std::optional<Move> last_known =
        state().moves.empty() ? std::nullopt : std::optional(state().moves.back());
    std::int64_t first = last_known ? last_known->first : 1;
    if (last_known) windows_ = last_known->windows;
    auto rollback = log_.rollbacks.begin();
    const auto replay_until = [&](Timestamp time) {
      for (; rollback != log_.rollbacks.end() && rollback->time < time; ++rollback) {
        if (last_known && rollback->time <= last_known->time) continue;
        move_to(rollback->target, first, rollback->time, rollback->undo, rollback->revives);
        if (rollback->window) leave_out(*rollback->window, first, rollback->time);
      }
    };
    const Item* previous = nullptr;
    for (const Item* item : own_) {
      if (sequence_of(item) < first) continue;
      const std::size_t moves_before = state().moves.size();
      if (item->metadata()) replay_until(logged_save(*item).value_or(item->metadata()->timestamp));
      const std::string parent = item->entry.manifest ? item->entry.manifest->parent : "";
      const bool follows_previous =
          previous && parent == previous->name() && state().moves.size() == moves_before;
      if (!follows_previous) move_to(parent, sequence_of(item), catalog_.context().now(), false, true);
      if (item->entry.manifest) windows_ = item->entry.manifest->windows;
      // For the windows since the last move, the manifests are more reliable than the log.
      if (!state().moves.empty()) state().moves.back().windows = windows_;
      first = sequence_of(item) + 1;
      previous = item;
    }
    replay_until(Timestamp::max());
  }

  void restore_pins() {
    const auto is_logged = [&](const Item* it) { return logged_save(*it) || !is_native(state(), it->entry); };
    const bool log_is_complete =
        !log_.has_bad_lines && !log_.saved.empty() && std::ranges::all_of(own_, is_logged);
    const Line line(state().moves);
    const Timestamp now = catalog_.context().now();
    for (const Item* item : own_) {
      const auto pin = log_.pinned.find(item->name());
      const auto spike = log_.spike_holds.find(item->name());
      const bool was_pinned =
          pin != log_.pinned.end() && concerns(item, pin->second) && pin->second > state().pins_changed;
      const bool has_lost_hold =
          spike != log_.spike_holds.end() && now - spike->second < spike_hold &&
          std::ranges::count(state().spikes, sequence_of(item), &SpikeRecord::held) == 0;
      const bool may_be_live = has_guessed_line_ && !line.contains(sequence_of(item));
      if (has_lost_hold)
        result_.not_recovered.push_back(
            item->name() + " was kept for a loss spike whose record is lost, so it is now pinned");
      if (!log_is_complete || was_pinned || has_lost_hold || may_be_live)
        state().pins.insert(sequence_of(item));
    }
    if (!log_is_complete && !own_.empty()) {
      result_.not_recovered.emplace_back(
          "the event log is missing or has gaps, so it can't prove what was pinned or rolled back last; "
          "every checkpoint is pinned, and `ckpt unpin` releases those that you don't need");
    } else if (has_guessed_line_) {
      result_.not_recovered.emplace_back(
          "a rollback's target has been pruned, so the live line is a guess; the checkpoints that seem to be "
          "abandoned are pinned");
    }
  }

  const Catalog& catalog_;
  LoggedChanges log_;
  bool has_old_;
  Rebuilt result_;
  std::vector<const Item*> own_;  // The committed checkpoints of this store, by sequence number.
  Windows windows_;               // Those of the line, as far as it has been replayed.
  bool has_guessed_line_ = false;
};

}  // namespace

Rebuilt rebuild_state(const Catalog& catalog, const std::optional<StoreState>& old) {
  // The state that the mirror last got serves as a backup. It knows the checkpoints that are only there.
  const auto mirror = read_mirror_record(catalog.context());
  Rebuilt rebuilt = Rebuilder(catalog, old || !mirror ? old : mirror->state).run();
  rebuilt.state.is_mirrored |= mirror.has_value();
  return rebuilt;
}

}  // namespace ckpt::internal
