#include "store/logged_changes.hpp"

#include <sstream>

#include "base/names.hpp"
#include "events/event.hpp"
#include "events/thinning.hpp"
#include "formats/text/time.hpp"

namespace ckpt::internal {
namespace {

void add_event(const Json& event, LoggedChanges& changes) {
  const std::string name = text_in(event, "event"), id = text_in(event, "id"),
                    detail = text_in(event, "detail");
  const auto time = parse_timestamp(text_in(event, "time"));
  changes.has_bad_lines |= name.empty();
  if (id.empty() || !time) return;
  if (name == "saved" || name == "deleted") {  // From here on, the id may name another checkpoint.
    changes.saved.erase(id);
    changes.scored.erase(id);
    changes.spike_holds.erase(id);
  }
  if (name == "saved") changes.saved[id] = *time;
  if (name == "recorded") changes.scored.insert(id);
  if (name == "spike") changes.spike_holds[id] = *time;
  if (name == "pinned") changes.pinned[id] = *time;
  if (name == "unpinned" || name == "deleted") changes.pinned.erase(id);

  // A rollback that a resume implies has another detail. The next checkpoint's parent records that one.
  const bool is_rollback =
      name == "rolled back" && detail.ends_with("back on it") && detail != "0 off the line, 0 back on it";
  if (is_rollback || name == "rollback undone")
    changes.rollbacks.push_back({id, *time, !is_rollback, !detail.ends_with(" 0 back on it")});
}

template <typename Filter>
LoggedChanges read_changes(const Context& context, Filter wanted) {
  LoggedChanges changes;
  try {
    std::istringstream lines(
        read_file(*context.fs, context.directory / events_name, 8 * max_event_bytes).value_or(""));
    for (std::string line; std::getline(lines, line);) {
      if (wanted(line)) add_event(parse_event(line), changes);
    }
  } catch (const Error&) {
    // Ignored: the log then proves nothing.
  }
  return changes;
}

}  // namespace

LoggedChanges read_pins_and_rollbacks(const Context& context) {
  return read_changes(context, [](const std::string& line) {
    return line.find("pinned") != std::string::npos || line.find("roll") != std::string::npos;
  });
}

LoggedChanges read_all_changes(const Context& context) {
  return read_changes(context, [](const std::string& line) { return !line.empty(); });
}

}  // namespace ckpt::internal
