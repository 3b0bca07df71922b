#pragma once

#include <optional>
#include <set>

#include "pipeline/snapshot_writer.hpp"
#include "ranks/team.hpp"
#include "save/publisher.hpp"

namespace ckpt::internal {

struct SavedFolder {
  Path path;
  std::int64_t sequence = 0;
};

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
  const Mirroring* mirroring = nullptr;

  // What only the leader brings to a save.
  struct Lead {
    Publisher& publisher;
    std::set<std::string>& warned;  // The parts that were already reported to differ by rank.
    // Every rank reads these messages before it gets to this save, so they are erased once all have reported.
    const std::vector<std::string>& earlier_keys;
    const std::optional<Manifest>& begun;  // Set if the folder has been made already.
  };

  SavedFolder lead(const Lead& leader) const;
  SavedFolder follow() const;
};

// Tells the other ranks that this one can't take part, so that they need not wait for it.
void withdraw_from_save(Team& team, const Round& round, const std::exception_ptr& cause) noexcept;

}  // namespace ckpt::internal
