#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "foreign/items.hpp"

namespace ckpt::internal {

// The results of reading checkpoints in full, by path, modification time and size. With them, a second plan
// reads only what has changed since the first.
using Verified = std::map<std::tuple<Path, Timestamp, std::uint64_t>, CheckpointInfo>;

// What a prune would do in another tool's folder. Each series is decided by itself.
struct ForeignPlan {
  std::vector<ForeignItem> items;
  std::vector<PruneDecision> decisions{};  // There is one for each item.
  // Positions in `items`: what a trainer would resume from, in each series that loses a checkpoint.
  std::vector<std::size_t> relied_on{};
  std::vector<std::string> warnings{};
};

// Changes nothing on disk. What the plan relies on is read in full, unless `verified` is null, as for a dry
// run.
ForeignPlan plan_foreign_prune(const ForeignRun& run, const Retention& policy, Verified* verified);

}  // namespace ckpt::internal
