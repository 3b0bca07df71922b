#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "api/events.hpp"
#include "ckpt/store.hpp"

namespace ckpt::cli {

// Formats a time as "2026-01-31 23:59:59", in UTC.
std::string short_time(Timestamp timestamp);

struct EventText {
  std::string time;
  std::string name;
  std::string step;
  std::string detail;
};
EventText describe_event(const internal::Json& event);

// Returns whether the event is a step or a health reading. There are too many of those to list.
bool is_measurement(const internal::Json& event);
bool is_restart(const internal::Json& event);

// Returns the count as text, or "-" if the checkpoint does not state that field.
std::string count_text(const CheckpointInfo& info, std::string_view field, std::int64_t count);

// Returns a text such as "ok, pinned" or "damaged, rolled back".
std::string status_text(const CheckpointInfo& info);

}  // namespace ckpt::cli
