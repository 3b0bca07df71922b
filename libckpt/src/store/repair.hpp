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
};

// Rebuilds a lost, damaged or outdated state.json, and keeps the old file beside it. Throws ErrorCode::busy
// under a running trainer.
RepairReport repair(const Context& context, bool dry_run);

// Rebuilds a lost state.json, with a warning, before a trainer or a command would write an empty one in its
// place. The caller holds the store lock.
void rebuild_if_lost(Catalog& catalog);

}  // namespace ckpt::internal
