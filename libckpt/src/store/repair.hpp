#pragma once

#include <string>
#include <vector>

#include "store/catalog.hpp"

namespace ckpt::internal {

struct RepairReport {
  std::string problem{};  // What was wrong with state.json. It is empty if nothing was.
  // These describe the run as it is after the repair.
  std::vector<CheckpointInfo> checkpoints{};
  std::vector<std::string> not_recovered{};
  std::vector<std::string> replaced{};  // The files that came from the mirror, or in a dry run their folders.
};

// Rebuilds a lost, damaged or outdated state.json, and keeps the old file beside it. Throws ErrorCode::busy
// under a running trainer.
RepairReport repair(const Context& context, bool dry_run);

// Does the same for a save that can't wait for a person, and warns. The caller holds both locks.
void repair_and_warn(const Context& context);

// Rebuilds a lost state.json, with a warning, before a trainer or a command would write an empty one in its
// place. The caller holds the store lock.
void rebuild_if_lost(Catalog& catalog);

// Copies state.json, if there is one, to state.json.before-repair.
void keep_old_state(const Context& context);

// Opens a catalog for a reader. If state.json is lost, damaged or outdated, it warns, says so in `fault`, and
// uses the state that a repair would write.
Catalog catalog_for_reading(const Context& context, std::string* fault = nullptr);

}  // namespace ckpt::internal
