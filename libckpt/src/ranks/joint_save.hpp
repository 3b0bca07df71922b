#pragma once

#include <set>

#include "pipeline/snapshot_writer.hpp"
#include "ranks/team.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {

// One rank's part in a save. The leader makes the folder, each rank writes its own data file there, and the
// leader commits once all are durable. Every rank learns the outcome.
struct JointSave {
  Team& team;
  const Context& context;
  Meeting meeting;
  const Snapshot& snapshot;
  Map samples;  // from sample_replicas, or empty
  Metadata metadata;
  std::function<const Written&(const Path& file)> write_data;
  std::function<std::string()> suspect;

  // Both return the checkpoint's id. `warned` holds the parts that were found to differ before.
  std::string lead(StoreWriter& writer, std::set<std::string>& warned) const;
  std::string follow() const;
};

// For a rank that can't take part, so that the others need not wait for it.
void withdraw_from_save(Team& team, const Meeting& meeting, const std::exception_ptr& cause) noexcept;

}  // namespace ckpt::internal
