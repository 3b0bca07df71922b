#include "store/state_check.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "store/membership.hpp"
#include "store/policy_file.hpp"

namespace ckpt::internal {
namespace {

bool is_by_last_trainer(const Item& item, const std::optional<WriterRecord>& writer) {
  return writer && item.entry.identity() && item.entry.identity()->writer == writer->token;
}

// A checkpoint of this store by an unknown trainer may also come from a copy of the run that went on
// elsewhere. Only writer.json, the log or its token can show that it was saved here.
const Item* unknown_checkpoint(const Catalog& catalog) {
  const StoreState& state = *catalog.stored_state();
  std::vector<const Item*> unknown;
  for (const Item& item : catalog.items()) {
    const Entry& entry = item.entry;
    if (entry.manifest && entry.identity()->store == state.store && entry.identity()->id == entry.name &&
        !belongs_to(state, entry))
      unknown.push_back(&item);
  }
  if (unknown.empty()) return nullptr;
  const auto writer = read_writer(catalog.context());
  const LoggedChanges log = read_all_changes(catalog.context());
  const auto found = std::ranges::find_if(unknown, [&](const Item* it) {
    const auto saved = log.saved.find(it->name());
    return is_by_last_trainer(*it, writer) || (saved != log.saved.end() && concerns(it, saved->second)) ||
           is_saved_here_since(catalog, state, *it);
  });
  return found == unknown.end() ? nullptr : *found;
}

// The log may be older than a state.json that adopted its checkpoints, so only native ones can contradict it.
const Item* native_item(const Catalog& catalog, const std::string& id, Timestamp time) {
  const Item* item = catalog.named(id);
  return concerns(item, time) && is_native(catalog.state(), item->entry) ? item : nullptr;
}

// Whether a trainer has run here, and so has written a ckpt.toml, and that file is now missing or empty.
bool is_policy_lost(const Catalog& catalog) {
  const StoreState& state = catalog.state();
  return (state.trainer_policy || !state.writers.empty()) && catalog.has_checkpoints() &&
         !has_policy_file(catalog.context());
}

// Release 0.1.0 did not list in state.json which checkpoints have a metrics.json.
std::set<std::string> not_known_as_scored(const Catalog& catalog) {
  std::set<std::string> names;
  for (const Item& item : catalog.items()) {
    if (item.ours && !item.lacks_score && !item.entry.has_recorded_metrics) names.insert(item.name());
  }
  return names;
}

}  // namespace

bool concerns(const Item* item, Timestamp time) {
  return item && (!item->metadata() || item->metadata()->timestamp <= time);
}

bool is_state_lost(const Catalog& catalog) {
  if (catalog.has_state_file() || !catalog.has_checkpoints()) return false;
  const Context& context = catalog.context();
  const auto writer = read_writer(context);
  return !read_all_changes(context).saved.empty() ||
         std::ranges::any_of(catalog.items(), [&](const Item& it) { return is_by_last_trainer(it, writer); });
}

// A file that is there but empty is being copied. Without the log, a change by an operator can't be ruled
// out.
bool must_wait_for_policy(const Catalog& catalog) {
  if (!is_policy_lost(catalog)) return false;
  const Context& context = catalog.context();
  return context.fs->status(context.directory / policy_name) ||
         !context.fs->status(context.directory / events_name) || read_all_changes(context).has_policy_change;
}

bool is_saved_here_since(const Catalog& catalog, const StoreState& state, const Item& item) {
  const auto is_as_new = [&](const Item& it) {
    return it.metadata() && belongs_to(state, it.entry) &&
           (it.entry.identity()->sequence >= item.entry.identity()->sequence ||
            it.metadata()->timestamp > item.metadata()->timestamp);
  };
  return item.metadata() && item.entry.identity()->writer.starts_with(directory_token(catalog.context())) &&
         std::ranges::none_of(catalog.items(), is_as_new);
}

std::optional<std::string> sign_of_outdated_state(const Catalog& catalog, const LoggedChanges& log) {
  if (!catalog.has_state_file()) return std::nullopt;
  if (const Item* item = unknown_checkpoint(catalog))
    return fmt::format("it does not know of {}", item->name());
  const std::vector<Move>& moves = catalog.state().moves;
  for (const LoggedChanges::Rollback& rollback : log.rollbacks) {
    const Item* target = native_item(catalog, rollback.target, rollback.time);
    if (!target || (!moves.empty() && rollback.time <= moves.back().time)) continue;
    if (std::ranges::count(moves, target->sequence, &Move::parent) == 0)
      return fmt::format("it does not know of the rollback to {}", target->name());
  }
  return std::nullopt;
}

std::vector<const Item*> lost_pins(const Catalog& catalog, const LoggedChanges& log) {
  std::vector<const Item*> items;
  for (const auto& [id, time] : log.pinned) {
    const Item* item = native_item(catalog, id, time);
    if (item && !catalog.state().pins.contains(item->sequence) && time > catalog.state().pins_changed)
      items.push_back(item);
  }
  return items;
}

void refuse_lost_state(const Catalog& catalog) {
  if (!is_state_lost(catalog)) return;
  fail(ErrorCode::damaged,
       "{} is missing, so the run's pins and rollbacks are unknown; unless a copy is still under way, "
       "`ckpt repair` rebuilds it",
       (catalog.context().directory / state_name).native());
}

void refuse_outdated_state(const Catalog& catalog, const LoggedChanges& log) {
  if (const auto sign = sign_of_outdated_state(catalog, log)) {
    fail(ErrorCode::damaged, "{} is older than the run: {}; `ckpt repair` brings it up to date",
         (catalog.context().directory / state_name).native(), *sign);
  }
}

void check_state_is_current(Catalog& catalog) {
  const Context& context = catalog.context();
  const LoggedChanges log = read_pins_and_rollbacks(context, not_known_as_scored(catalog));
  refuse_outdated_state(catalog, log);
  std::set<std::int64_t> pinned, scored;
  for (const Item* item : lost_pins(catalog, log)) {
    if (item->pinned) continue;
    context.log.warn(
        "{} was pinned, but {} has lost that pin; the checkpoint stays, and `ckpt repair` pins it again",
        item->name(), (context.directory / state_name).native());
    pinned.insert(item->sequence);
  }
  for (const auto& [id, time] : log.scored) {
    if (const Item* item = native_item(catalog, id, time)) scored.insert(item->sequence);
  }
  for (const std::int64_t sequence : pinned) catalog.remember_pin(sequence);
  if (!scored.empty()) catalog.remember_scored(scored);
}

std::string missing_for_prune(const Catalog& catalog) {
  refuse_lost_state(catalog);
  if (!catalog.has_state_file() && catalog.has_checkpoints()) {
    return fmt::format(
        "there is no {} to say what is pinned; unless a copy is still under way, `ckpt repair` makes one",
        state_name);
  }
  if (!is_policy_lost(catalog)) return "";
  return fmt::format(
      "the run's {} is missing or empty; unless a copy is still under way, set a new policy with `ckpt "
      "policy`",
      policy_name);
}

}  // namespace ckpt::internal
