#include "store/known_state.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/names.hpp"
#include "store/repair.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

bool is_older(const StoreState& state, const StoreState& known) {
  const auto last_spike = [](const StoreState& it) {
    return it.spikes.empty() ? Timestamp{} : it.spikes.back().time;
  };
  return !std::ranges::includes(state.writers, known.writers) || state.moves.size() < known.moves.size() ||
         last_spike(state) < last_spike(known) ||
         (state.pins_changed < known.pins_changed && !std::ranges::includes(state.pins, known.pins));
}

}  // namespace

KnownState::KnownState(const Catalog& catalog) : known_(catalog.stored_state()), log_(catalog.context(), 0) {}

void KnownState::note(const Catalog& catalog) {
  const std::optional<StoreState>& stored = catalog.stored_state();
  if (stored && !(known_ && is_older(*stored, *known_))) known_ = stored;
}

bool KnownState::reload(Catalog& catalog) {
  note(catalog);
  std::string_view fault;
  try {
    catalog.reload_state();
    note(catalog);
    if (known_ == catalog.stored_state()) return false;
    fault = catalog.has_state_file() ? "replaced by an older one" : "removed";
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    fault = "damaged";
  }
  const Context& context = catalog.context();
  needs_check_ = true;
  write_again(catalog);
  note_event(context, "state rebuilt", "", fmt::format("it was {} under its trainer", fault));
  if (fault == "removed") return true;
  context.log.warn("{} was {} while the trainer was running; the trainer has written it again",
                   (context.directory / state_name).native(), fault);
  return false;
}

// A pin that only the replaced file has is kept too, because the trainer may not have seen it yet.
void KnownState::write_again(Catalog& catalog) {
  StoreState state = known_.value_or(catalog.state());
  if (const StoreState& found = catalog.state(); found.store == state.store)
    state.pins.insert(found.pins.begin(), found.pins.end());
  keep_old_state(catalog.context());
  catalog.store_state(std::move(state));
  known_ = catalog.stored_state();
}

// A pin may have been made, and lost to a backup, between two reloads. Only the log shows that.
void KnownState::check(Catalog& catalog) {
  try {
    needs_check_ |= mentions_pin_or_rollback(log_.unread_text());
  } catch (const Error&) {
    // Ignored: the log then proves nothing.
  }
  if (needs_check_) check_state_is_current(catalog);
  needs_check_ = false;
}

}  // namespace ckpt::internal
