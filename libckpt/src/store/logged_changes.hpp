#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/context.hpp"
#include "formats/native/window.hpp"

namespace ckpt::internal {

// The changes in events.jsonl that state.json should also have. Checkpoints are named by id.
struct LoggedChanges {
  struct Rollback {
    std::string target;
    Timestamp time;
    bool undo = false;
    bool revives = false;            // It brought checkpoints back onto the live line.
    std::optional<Window> window{};  // It was a rewind, which left out this data.
  };

  std::map<std::string, Timestamp> pinned{};  // When each was pinned, unless it has been unpinned since.
  std::vector<Rollback> rollbacks{};          // Oldest first. Those that moved nothing are left out.
  std::map<std::string, Timestamp> scored{};  // When metrics were last recorded on each.

  // These are filled only by read_all_changes().
  std::map<std::string, Timestamp> saved{};  // When each was saved, unless it has been deleted since.
  std::map<std::string, Timestamp> spike_holds{};
  bool has_policy_change = false;
  bool has_bad_lines = false;
};

// These return an empty result if there is no log, or it can't be read. The first is quick, because it parses
// only the few lines that may be pins or rollbacks, or record metrics on one of `unscored`.
LoggedChanges read_pins_and_rollbacks(const Context& context, const std::set<std::string>& unscored = {});
LoggedChanges read_all_changes(const Context& context);

// Whether some text of the log may tell of a pin or a rollback.
bool mentions_pin_or_rollback(std::string_view text);

// Whether the log says that this checkpoint was saved, and neither deleted nor followed by a start from zero.
bool is_logged_as_saved(const Context& context, const std::string& id);

// Logs a rollback or its undo, which took `abandoned` checkpoints off the live line and put `revived` on it.
void note_rollback(const Context& context, const std::string& target, bool undo, std::size_t abandoned,
                   std::size_t revived);

}  // namespace ckpt::internal
