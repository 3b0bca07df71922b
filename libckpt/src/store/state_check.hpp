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

// Whether the directory has checkpoints and signs that they were saved there, but no state.json. A directory
// into which only checkpoints and a policy were copied never had one.
bool is_state_lost(const Catalog& catalog);

// Whether a checkpoint was saved in this very directory, after all those that `state` knows. That shows an
// outdated state even if writer.json and the log are as old.
bool is_saved_here_since(const Catalog& catalog, const StoreState& state, const Item& item);

// Returns what shows that state.json misses a trainer's start or a rollback, as an old backup would.
std::optional<std::string> sign_of_outdated_state(const Catalog& catalog, const LoggedChanges& log);

// Returns the checkpoints that the log shows as pinned and state.json does not.
std::vector<const Item*> lost_pins(const Catalog& catalog, const LoggedChanges& log);

// These throw ErrorCode::damaged, and point to `ckpt repair`.
void refuse_lost_state(const Catalog& catalog);
void refuse_outdated_state(const Catalog& catalog, const LoggedChanges& log);

// Refuses an outdated state, and tells the catalog of the pins and the recorded metrics that only the log
// knows. A lost pin causes a warning. The caller holds the store lock, so that no change is half logged.
void check_state_is_current(Catalog& catalog);

// Pins, rollbacks and the policy may be the last files to arrive in a copy, so nothing is pruned without
// them. Returns which is missing, as a sentence with the way forward, or "". Refuses a lost state.
std::string missing_for_prune(const Catalog& catalog);

// Whether the run's ckpt.toml is missing or empty, and may be on its way here with settings that keep more
// than a trainer's options do. If not, a trainer writes a missing file again.
bool must_wait_for_policy(const Catalog& catalog);

}  // namespace ckpt::internal
