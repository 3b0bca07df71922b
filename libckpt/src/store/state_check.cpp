#include "store/state_check.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "store/membership.hpp"

namespace ckpt::internal {
namespace {

bool is_by_last_trainer(const Item& item, const std::optional<WriterRecord>& writer) {
  return writer && item.entry.identity() && item.entry.identity()->writer == writer->token;
}

// A checkpoint of this store by an unknown trainer may also come from a copy of the run that went on
// elsewhere. Only writer.json or the log can show that it was saved here.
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
    return is_by_last_trainer(*it, writer) || (saved != log.saved.end() && concerns(it, saved->second));
  });
  return found == unknown.end() ? nullptr : *found;
}

// The log may be older than a state.json that adopted its checkpoints, so only native ones can contradict it.
const Item* native_item(const Catalog& catalog, const std::string& id, Timestamp time) {
  const Item* item = catalog.named(id);
  return concerns(item, time) && is_native(catalog.state(), item->entry) ? item : nullptr;
}

}  // namespace

bool concerns(const Item* item, Timestamp time) {
  return item && (!item->metadata() || item->metadata()->timestamp <= time);
}

bool is_state_lost(const Catalog& catalog) {
  if (catalog.has_state_file() || !catalog.has_checkpoints()) return false;
  const Context& context = catalog.context();
  const auto writer = read_writer(context);
  return context.fs->status(context.directory / policy_name) || !read_all_changes(context).saved.empty() ||
         std::ranges::any_of(catalog.items(), [&](const Item& it) { return is_by_last_trainer(it, writer); });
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

void check_state_is_current(Catalog& catalog) {
  const Context& context = catalog.context();
  const std::string path = context.directory / state_name;
  const LoggedChanges log = read_pins_and_rollbacks(context);
  if (const auto sign = sign_of_outdated_state(catalog, log))
    fail(ErrorCode::damaged, "{} is older than the run: {}; `ckpt repair` brings it up to date", path, *sign);
  std::vector<std::int64_t> sequences;
  for (const Item* item : lost_pins(catalog, log)) {
    context.log.warn("{} was pinned, which {} does not know; it stays, and `ckpt repair` pins it again",
                     item->name(), path);
    sequences.push_back(item->sequence);
  }
  for (const std::int64_t sequence : sequences) catalog.remember_pin(sequence);
}

}  // namespace ckpt::internal
