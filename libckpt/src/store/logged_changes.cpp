#include "store/logged_changes.hpp"

#include <sstream>

#include "base/names.hpp"
#include "events/events.hpp"
#include "events/thinning.hpp"
#include "formats/text/time.hpp"

namespace ckpt::internal {
namespace {

// The detail of a rollback's event has these words since release 0.1.0, so they are part of the log's format.
constexpr std::string_view after_abandoned = " off the line, ";
constexpr std::string_view after_revived = " back on it";

// A resume that skips newer checkpoints also logs a rollback, with another detail. That event is ignored
// here, because the next checkpoint's `parent` records the same rollback.
void add_rollback(LoggedChanges::Rollback rollback, std::string_view detail, LoggedChanges& changes) {
  const std::size_t middle = detail.find(after_abandoned);
  if (middle == std::string_view::npos || !detail.ends_with(after_revived)) return;
  rollback.revives = !detail.substr(middle + after_abandoned.size()).starts_with('0');
  if (rollback.undo || rollback.revives || !detail.starts_with('0'))
    changes.rollbacks.push_back(std::move(rollback));
}

void add_event(const Json& event, LoggedChanges& changes) {
  const std::string name = text_in(event, "event"), id = text_in(event, "id"),
                    detail = text_in(event, "detail");
  const auto time = parse_timestamp(text_in(event, "time"));
  changes.has_bad_lines |= name.empty();
  changes.has_policy_change |= name == "policy changed";
  if (id.empty() || !time) return;
  if (name == "saved" || name == "deleted") {  // From here on, the id may name another checkpoint.
    changes.saved.erase(id);
    changes.scored.erase(id);
    changes.spike_holds.erase(id);
  }
  if (name == "saved") changes.saved[id] = *time;
  if (name == "recorded") changes.scored[id] = *time;
  if (name == "spike") changes.spike_holds[id] = *time;
  if (name == "pinned") changes.pinned[id] = *time;
  if (name == "unpinned" || name == "deleted") changes.pinned.erase(id);
  if (name == "rolled back" || name == "rollback undone")
    add_rollback({id, *time, name == "rollback undone"}, detail, changes);
  if (const auto window = window_in(event); window && name == rewound_event)
    changes.rollbacks.push_back({.target = id, .time = *time, .window = window});
}

template <typename Action>
void for_each_line(const Context& context, Action action) {
  try {
    std::istringstream lines(
        read_file(*context.fs, context.directory / events_name, 8 * max_event_bytes).value_or(""));
    for (std::string line; std::getline(lines, line);) action(line);
  } catch (const Error&) {
    // Ignored: the log then proves nothing.
  }
}

template <typename Filter>
LoggedChanges read_changes(const Context& context, Filter wanted) {
  LoggedChanges changes;
  for_each_line(context, [&](const std::string& line) {
    if (wanted(line)) add_event(parse_event(line), changes);
  });
  return changes;
}

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool may_record_on(const std::string& line, const std::set<std::string>& ids) {
  if (ids.empty() || !has(line, "\"recorded\"")) return false;
  const std::size_t id = line.find("step-");
  return id != std::string::npos && ids.contains(line.substr(id, line.find('"', id) - id));
}

}  // namespace

bool mentions_pin_or_rollback(std::string_view text) {
  return has(text, "pinned") || has(text, "rolled back") || has(text, "rollback undone");
}

LoggedChanges read_pins_and_rollbacks(const Context& context, const std::set<std::string>& unscored) {
  return read_changes(context, [&](const std::string& line) {
    return mentions_pin_or_rollback(line) || may_record_on(line, unscored);
  });
}

LoggedChanges read_all_changes(const Context& context) {
  return read_changes(context, [](const std::string& line) { return !line.empty(); });
}

bool is_logged_as_saved(const Context& context, const std::string& id) {
  bool is_saved = false;
  for_each_line(context, [&](const std::string& line) {
    if (!has(line, id) && !has(line, "\"started\"")) return;
    const Json event = parse_event(line);
    const std::string name = text_in(event, "event");
    if (name == "started") is_saved = false;
    if (text_in(event, "id") == id && (name == "saved" || name == "deleted")) is_saved = name == "saved";
  });
  return is_saved;
}

void note_rollback(const Context& context, const std::string& target, bool undo, std::size_t abandoned,
                   std::size_t revived) {
  note_event(context, undo ? "rollback undone" : "rolled back", target,
             fmt::format("{}{}{}{}", abandoned, after_abandoned, revived, after_revived));
}

}  // namespace ckpt::internal
