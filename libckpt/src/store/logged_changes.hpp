#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/context.hpp"

namespace ckpt::internal {

// What events.jsonl tells of the changes that state.json should hold. Checkpoints are named by id.
struct LoggedChanges {
  struct Rollback {
    std::string target;
    Timestamp time;
    bool undo = false;
    bool revives = false;  // It brought checkpoints back onto the live line.
  };

  std::map<std::string, Timestamp> pinned{};  // When each was pinned, unless it has been unpinned since.
  std::vector<Rollback> rollbacks{};          // Oldest first. Those that moved nothing are left out.

  // These are filled only by read_all_changes().
  std::map<std::string, Timestamp> saved{};  // When each was saved, unless it has been deleted since.
  std::set<std::string> scored{};
  std::map<std::string, Timestamp> spike_holds{};
  bool has_bad_lines = false;
};

// Both return an empty result if there is no log, or it can't be read. The first is quick, because it parses
// only the few lines that may be pins or rollbacks.
LoggedChanges read_pins_and_rollbacks(const Context& context);
LoggedChanges read_all_changes(const Context& context);

}  // namespace ckpt::internal
