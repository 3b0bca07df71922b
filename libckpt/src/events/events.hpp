#pragma once

#include <vector>

#include "base/context.hpp"
#include "events/event.hpp"

// events.jsonl. Nothing depends on it being written, or on what it holds being well formed.
namespace ckpt::internal {

// Thins the file when it grows past its limit.
void append_events(const Context& context, const std::vector<Json>& events) noexcept;

// Appends one event. `id` names the checkpoint that it concerns, if any.
void note_event(const Context& context, std::string_view event, std::string_view id,
                std::string_view detail) noexcept;

class EventReader {
 public:
  // Of what is there already, it reads only the last `backlog` bytes.
  explicit EventReader(Context context, std::uint64_t backlog = std::uint64_t{32} << 20);

  // The events that are new since the last call, in the order of their times, also across a thinning.
  std::vector<Json> next();

 private:
  std::string unread_text();

  Context context_;
  std::uint64_t offset_ = 0;
  std::string last_read_;  // the bytes before `offset_`, by which the place is found again
};

}  // namespace ckpt::internal
