#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"
#include "formats/native/window.hpp"

// An event is one line of events.jsonl. Users may edit that file, so any field may be missing or malformed.
namespace ckpt::internal {

// `ckpt run` and the report act on these events of a trainer.
inline constexpr std::string_view rewound_event = "rewound";
inline constexpr std::string_view skipped_event = "skipped";
inline constexpr std::string_view restart_event = "restarts to rewind";
inline constexpr std::string_view rewind_failed_event = "rewind failed";
inline constexpr std::string_view preempted_event = "preempted";
inline constexpr std::string_view out_of_memory_event = "out of memory";
// The detail of a `resumed` event that is part of a rewind, and so no restart.
inline constexpr const char* within_trainer = "by the running trainer";

Json new_event(std::string_view name, Timestamp time);

// A line that is not JSON gives a value with no fields.
Json parse_event(std::string_view line);

// These return "", or nothing, for a field that is absent or has another type.
std::string text_in(const Json& event, const char* field);
std::optional<double> number_in(const Json& event, const char* field);
std::optional<std::int64_t> step_in(const Json& event);
std::optional<Window> window_in(const Json& event);

}  // namespace ckpt::internal
