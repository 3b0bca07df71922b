#pragma once

#include <set>

#include "pipeline/snapshot_writer.hpp"
#include "ranks/team.hpp"
#include "save/publisher.hpp"

namespace ckpt::internal {

// One rank's part in a save by several ranks. The leader makes the folder, each rank writes its own data file
// there, and the leader commits once all of them are durable. Every rank learns the outcome.
struct JointSave {
  Team& team;
  const Context& context;
  Round round;
  const Snapshot& snapshot;
  Map samples;  // From sample_replicas, or empty if this save does not compare the replicas.
  Metadata metadata;
  std::function<const Written&(const Path& file)> write_data;
  std::function<std::string()> suspect;

  // Both return the checkpoint's id. `warned` holds the parts that were already reported to differ by rank.
  std::string lead(Publisher& publisher, std::set<std::string>& warned) const;
  std::string follow() const;
};

// Tells the other ranks that this one can't take part, so that they need not wait for it.
void withdraw_from_save(Team& team, const Round& round, const std::exception_ptr& cause) noexcept;

}  // namespace ckpt::internal
