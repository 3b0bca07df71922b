#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/catalog.hpp"
#include "store/logged_changes.hpp"

// Finds out whether state.json still describes the checkpoints around it.
namespace ckpt::internal {

// Whether an event about the item's id, at that time, concerns this checkpoint and not an earlier one of that
// name.
bool concerns(const Item* item, Timestamp time);

// Whether the directory has checkpoints and signs that a trainer has run there, but no state.json. A
// directory into which only checkpoints were copied never had one.
bool is_state_lost(const Catalog& catalog);

// Returns what shows that state.json misses a trainer's start or a rollback, as an old backup would.
std::optional<std::string> sign_of_outdated_state(const Catalog& catalog, const LoggedChanges& log);

// Returns the checkpoints that the log shows as pinned and state.json does not.
std::vector<const Item*> lost_pins(const Catalog& catalog, const LoggedChanges& log);

// Throws ErrorCode::damaged for an outdated state. A lost pin only causes a warning, and the catalog then
// treats that checkpoint as pinned. The caller holds the store lock, so that no change is half logged.
void check_state_is_current(Catalog& catalog);

}  // namespace ckpt::internal
