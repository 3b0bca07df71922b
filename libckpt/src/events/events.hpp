#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/context.hpp"
#include "events/event.hpp"

// Writes and reads the event log, events.jsonl. No checkpoint depends on the log being written or well
// formed.
namespace ckpt::internal {

// Appends the events, and thins the file if it has grown past its limit. The first failure in a directory
// causes a warning.
void append_events(const Context& context, const std::vector<Json>& events) noexcept;

// Appends one event. `id` names the checkpoint that it concerns, if any.
void note_event(const Context& context, std::string_view event, std::string_view id,
                std::string_view detail) noexcept;

// Follows the event log as it grows, and returns only complete lines.
class EventReader {
 public:
  // Of the events that are already in the file, only the last `backlog` bytes are read.
  explicit EventReader(Context context, std::uint64_t backlog = std::uint64_t{32} << 20);

  // Returns the events that are new since the last call, sorted by time. It keeps its place even if the file
  // was thinned in between.
  std::vector<Json> next();

  // This is next() without the parsing.
  std::string unread_text();

 private:
  Context context_;
  std::uint64_t offset_ = 0;
  std::string last_read_;  // The bytes just before `offset_`. They are searched for after a thinning.
};

}  // namespace ckpt::internal
