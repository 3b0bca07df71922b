#include "mirror/merge.hpp"

#include <algorithm>
#include <set>
#include <sstream>
#include <tuple>
#include <unordered_set>
#include <utility>

#include "base/names.hpp"
#include "events/events.hpp"
#include "events/thinning.hpp"
#include "formats/fail.hpp"
#include "mirror/arrivals.hpp"
#include "mirror/parts.hpp"
#include "store/locks.hpp"
#include "store/membership.hpp"
#include "store/policy_file.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

// Returns the newest of the catalog's own checkpoints that `state` has no place for, or that has the number
// `first_new` or a higher one.
const Item* newest_unknown(const Catalog& catalog, const StoreState& state, std::int64_t first_new) {
  const auto found = std::find_if(catalog.items().rbegin(), catalog.items().rend(), [&](const Item& it) {
    return it.ours && it.entry.is_committed() && (!belongs_to(state, it.entry) || it.sequence >= first_new);
  });
  return found == catalog.items().rend() ? nullptr : &*found;
}

// With separate disks, the mirror's state would drop the saves of a start that it has not heard of.
bool has_parts_unknown_to(const MirrorScan& scan, const Catalog& local) {
  return std::ranges::any_of(uncommitted_parts(local.context()), [&](const auto& it) {
    const Entry entry{.name = it.first, .manifest = it.second};
    return belongs_to(local.state(), entry) && !belongs_to(scan.owner_state(), entry);
  });
}

// Returns how many moves both states begin with. Moves are compared by their effect, because two machines
// that make the same rollback give it different numbers and times.
std::size_t common_moves(const StoreState& first, const StoreState& second) {
  const auto effect = [](const Move& it) { return std::tie(it.parent, it.undo, it.windows); };
  return static_cast<std::size_t>(std::ranges::mismatch(first.moves, second.moves, {}, effect, effect).in1 -
                                  first.moves.begin());
}

bool has_rollback_to_make(const StoreState& state, const MirrorScan& scan) {
  const std::set<std::string> undone = undone_moves(scan.changes(), state);
  const auto is_to_make = [&](const Change& it) {
    return it.moves_line() && !state.changes.contains(it.name) && !undone.contains(it.name);
  };
  return std::ranges::any_of(scan.changes(), is_to_make);
}

void refuse_rollback(const StoreState& state, const MirrorScan& scan) {
  if (!has_rollback_to_make(state, scan)) return;
  throw Refusal(ErrorCode::busy,
                fmt::format("the run has been rolled back on the mirror {0}; to follow that rollback, "
                            "restart the trainer with this mirror, or stop it and run `ckpt sync {0} DIR`",
                            scan.context().directory.native()));
}

// An empty mirror that should not be empty is more often an absent mount or a mistyped name than a lost
// bucket.
void check_nothing_is_lost(const Link& link, const Catalog& local, const MirrorScan& scan) {
  std::vector<MirroredCheckpoint> lost = local.live_elsewhere();
  std::erase_if(lost, [&](const MirroredCheckpoint& it) {
    return it.place != MirroredCheckpoint::Place::mirror || scan.files().has(it.id, manifest_name);
  });
  if (lost.empty() || !local.mirror()) return;
  const std::string& address = link.mirror.address().text;
  const std::string& earlier = local.mirror()->address;
  if (!scan.catalog().has_checkpoints() && (earlier == address || !local.has_checkpoints())) {
    fail(ErrorCode::io,
         "the mirror {} has no checkpoints, but {} was last seen in {}; check the address and any mount, or "
         "delete {} if that checkpoint is lost for good",
         address, lost.back().id, earlier, (link.local.directory / mirror_record_name).native());
  }
  if (earlier != address)
    link.local.log.warn("{} is only in the previous mirror {}, and will not be copied to {}", lost.back().id,
                        earlier, address);
}

std::set<std::int64_t> merged_pins(const std::set<std::int64_t>& base, std::set<std::int64_t> local,
                                   const std::set<std::int64_t>& remote) {
  std::erase_if(local, [&](std::int64_t it) { return base.contains(it) && !remote.contains(it); });
  std::ranges::set_difference(remote, base, std::inserter(local, local.end()));
  return local;
}

void merge_policy(const Context& local, const MirrorScan& scan, const Settings& base, bool mirror_leads) {
  const std::optional<Settings> remote = scan.owner_policy();
  if (!remote) return;
  if (!has_policy_file(local))
    return replace_file(*local.fs, local.directory / policy_name, scan.claim().policy);
  const Retention before = read_policy(local);
  Change change{.kind = Change::Kind::policy};
  for (const Setting& setting : all_settings()) {
    const auto value = [&](const Settings& in) {
      return in.contains(setting.name) ? in.find(setting.name)->second : "";
    };
    if (value(*remote) != value(base) && (mirror_leads || value(to_settings(before)) == value(base)))
      change.settings.emplace(setting.name, value(*remote));
  }
  if (const Retention after = with_change(before, change); after != before) write_policy(local, after);
}

// Returns false if ckpt.toml is not valid. The change can then wait safely, because an invalid policy stops
// pruning on both sides.
template <typename Action>
bool try_policy_change(const Action& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
    return false;
  }
}

void add_metrics(const Context& local, const std::string& folder, const Metrics& added, bool replaces) {
  if (added.empty() || !local.fs->status(local.directory / folder / manifest_name)) return;
  const Metrics before =
      metrics_in(read_file(*local.fs, local.directory / folder / metrics_name, max_event_bytes));
  Metrics after = replaces ? added : before;
  after.merge(Metrics(replaces ? before : added));
  const std::string text = encode_metrics(after);
  if (text != encode_metrics(before)) replace_file(*local.fs, local.directory / folder / metrics_name, text);
}

// An unpin on the mirror does not take back a pin that was made here afterwards.
bool is_overtaken(const Context& local, const Change& change) {
  if (change.kind != Change::Kind::unpin) return false;
  const LoggedChanges log = read_pins_and_rollbacks(local);
  return log.pinned.contains(change.id) && log.pinned.at(change.id) > change.time;
}

// The caller holds the store lock. Records of damage are not applied, because damage in the mirror says
// nothing about the local files.
void make_changes(const Link& link, const MirrorScan& scan) {
  const Context& local = link.local;
  BothPlaces both(local, link.mirror, scan.files());
  const std::set<std::string> undone = undone_moves(scan.changes(), both.catalog.state());
  for (const Change& change : scan.changes()) {
    if (both.catalog.state().changes.contains(change.name)) continue;
    const auto change_policy = [&] { write_policy(local, with_change(read_policy(local), change)); };
    if (change.kind == Change::Kind::policy && !try_policy_change(change_policy)) continue;
    add_metrics(local, change.id, change.metrics, true);
    const bool applies =
        change.kind != Change::Kind::damage && !undone.contains(change.name) && !is_overtaken(local, change);
    StoreState state = applies ? with_change(both.catalog, change) : both.catalog.state();
    state.changes.insert(change.name);
    both.catalog.store_state(std::move(state));
    if (applies) append_events(local, std::vector(1, event_of(change)));
  }
}

// The log of the machine that ran last comes first. Readers sort the lines by their times.
void merge_log(const Context& local, std::string text) {
  const Path path = local.directory / events_name;
  text.resize(text.rfind('\n') + 1);
  std::unordered_set<std::string> known;
  std::istringstream theirs(text), ours(read_file(*local.fs, path, 8 * max_event_bytes).value_or(""));
  for (std::string line; std::getline(theirs, line);) known.insert(line);
  for (std::string line; std::getline(ours, line);) text += known.contains(line) ? "" : line + "\n";
  replace_file(*local.fs, path, text);
}

StoreState merged_state(Catalog& local, const MirrorScan& scan, const StoreState& base, bool mirror_leads) {
  const StoreState& remote = scan.owner_state();
  StoreState state = mirror_leads ? remote : local.state();
  state.is_mirrored = true;
  state.damage.clear();
  if (local.state().store != state.store) return state;
  state.damage = local.state().damage;
  if (scan.is_empty()) return state;
  std::set<std::int64_t> pins = local.state().pins;
  for (const Item& item : local.items()) {
    if (item.pinned) pins.insert(item.sequence);
  }
  state.pins = merged_pins(base.pins, std::move(pins), remote.pins);
  for (const StoreState* side : {&local.state(), &remote}) {
    state.pins_changed = std::max(state.pins_changed, side->pins_changed);
    state.scored.insert(side->scored.begin(), side->scored.end());
    state.changes.insert(side->changes.begin(), side->changes.end());
  }
  return state;
}

}  // namespace

Lead compare_lines(const Catalog& local, const MirrorScan& scan) {
  if (scan.is_empty()) return {};
  const std::string &here = local.context().directory.native(), &there = scan.context().directory.native();
  const StoreState &ours = local.state(), &theirs = scan.owner_state();
  if (ours.store != theirs.store) {
    if (!local.has_history()) return {.mirror_is_ahead = true};
    throw Refusal(ErrorCode::invalid_state,
                  fmt::format("{} is the mirror of another run, not of {}; give each run a mirror of its own",
                              there, here));
  }
  const std::size_t common = common_moves(ours, theirs);
  // A checkpoint whose number the mirror has since given to a rollback would seem to follow that rollback.
  const std::int64_t first_taken =
      common < theirs.moves.size() ? theirs.moves[common].first : std::numeric_limits<std::int64_t>::max();
  const Item* only_here = newest_unknown(local, theirs, first_taken);
  const Item* only_there = newest_unknown(scan.catalog(), ours, local.next_sequence());
  const Lead result{only_here || common < ours.moves.size(), only_there || common < theirs.moves.size()};
  if (!result.local_is_ahead || !result.mirror_is_ahead) return result;
  throw Refusal(
      ErrorCode::invalid_state,
      fmt::format("{0} and its mirror {1} have diverged: only the directory has {2}, and only the mirror has "
                  "{3}. To go on from the mirror, move {0} aside; to go on from {0}, give it a new mirror",
                  here, there, only_here ? only_here->name() : "a rollback",
                  only_there ? only_there->name() : "a rollback"));
}

bool is_behind(const Catalog& local, const MirrorScan& scan) {
  return compare_lines(local, scan).mirror_is_ahead || has_rollback_to_make(local.state(), scan);
}

void merge_from_mirror(const Link& link, const MirrorScan& scan, Merge how) {
  const Context& context = link.local;
  const std::optional<MirrorRecord> record = link.record();
  const bool has_new_owner = !record || record->owner != scan.owner();
  const bool is_others = !record || record->claim != scan.owner();
  std::vector<std::string> wanted;
  for (const std::string_view name : {events_name, sizes_name}) {
    if (how == Merge::follow && is_others && scan.files().has(std::string(name))) wanted.emplace_back(name);
  }
  const Texts others = link.mirror.get_texts(wanted);

  const Lock lock = lock_store(context);
  Catalog local(context);
  refuse_lost_state(local);
  check_state_is_current(local);
  const auto [local_is_ahead, mirror_is_ahead] = compare_lines(local, scan);
  check_nothing_is_lost(link, local, scan);
  if (how == Merge::stay && mirror_is_ahead) {
    throw Refusal(ErrorCode::invalid_state,
                  fmt::format("the mirror {0} is ahead of {1}, which is an older copy of the run; to update "
                              "the directory, stop its trainer and run `ckpt sync {0} {1}`",
                              link.mirror.address().text, context.directory.native()));
  }
  if (how == Merge::stay) refuse_rollback(local.state(), scan);
  // A second copy only receives. With no record of it, its old pins and settings would pass for changes.
  if (how == Merge::stay && !link.is_recorded) return;
  const bool mirror_leads = mirror_is_ahead || (how == Merge::follow && has_new_owner && !local_is_ahead &&
                                                !scan.is_empty() && !has_parts_unknown_to(scan, local));

  if (record || mirror_leads || !has_policy_file(context))
    try_policy_change(
        [&] { merge_policy(context, scan, record ? record->policy : Settings{}, mirror_leads); });
  for (const Item& item : local.items()) {
    if (item.ours && scan.whole(item.name(), *item.entry.identity()))
      add_metrics(context, item.name(), metrics_in(scan.files(), item.name()), mirror_leads);
  }
  // mirror.json comes after state.json, because it says which pins have been merged into that.
  StoreState state =
      merged_state(local, scan, record && record->state ? *record->state : StoreState{}, mirror_leads);
  if (state != local.stored_state()) local.store_state(std::move(state));
  try {
    for (const auto& [name, text] : others) {
      if (name == events_name && !local_is_ahead) merge_log(context, text);
      if (name != events_name && !context.fs->status(context.directory / name))
        replace_file(*context.fs, context.directory / name, text);
    }
  } catch (const Error& error) {
    context.log.warn("{}; checkpoints are not affected", error.what());
  }
  make_changes(link, scan);
  link.update_record([&](MirrorRecord& it) {
    it.sending.clear();
    note_owner(it, scan);
    note_all_arrivals(it, Catalog(context), scan);
  });
}

void merge_changes(const Link& link, const MirrorScan& scan) {
  const std::optional<StoreState> state = read_state(link.local);
  if (!state) fail(ErrorCode::io, "{} is missing", (link.local.directory / state_name).native());
  refuse_rollback(*state, scan);
  if (!link.is_recorded) return;
  if (std::ranges::all_of(scan.changes(), [&](const Change& it) { return state->changes.contains(it.name); }))
    return;
  const Lock lock = lock_store(link.local);
  make_changes(link, scan);
}

void assume_merged_state(Catalog& both, const Catalog& local, const MirrorScan& scan) {
  if (compare_lines(local, scan).mirror_is_ahead) both.assume_state(scan.owner_state());
  const std::set<std::string> undone = undone_moves(scan.changes(), both.state());
  for (const Change& change : scan.changes()) {
    if (change.moves_line() && !undone.contains(change.name) && !both.state().changes.contains(change.name))
      both.assume_state(with_change(both, change));
  }
}

void mark_as_mirrored(const Link& link) {
  const Lock lock = lock_store(link.local);
  Catalog local(link.local);
  if (StoreState state = local.state(); !std::exchange(state.is_mirrored, true) || !local.has_state_file())
    local.store_state(std::move(state));
  update_mirror_record(link.local, [&](MirrorRecord& record) {
    if (record.address.empty()) record.address = link.mirror.address().text;
    record.sends = true;
  });
}

}  // namespace ckpt::internal
