#pragma once

#include <string>

#include "api/events.hpp"
#include "ckpt/store.hpp"

namespace ckpt::cli {

// "2026-01-31 23:59:59"
std::string short_time(Timestamp timestamp);

struct EventText {
  std::string time;
  std::string name;
  std::string step;
  std::string detail;
};
EventText describe_event(const internal::Json& event);

// Steps and readings, of which there are too many to list.
bool is_measurement(const internal::Json& event);

// "-" where the checkpoint does not tell that field.
std::string count_text(const CheckpointInfo& info, std::string_view field, std::int64_t count);

// Such as "ok, pinned" or "damaged, rolled back".
std::string status_text(const CheckpointInfo& info);

}  // namespace ckpt::cli
