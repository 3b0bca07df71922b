#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"
#include "formats/native/sealed_json.hpp"

// An event is one line of events.jsonl. Users may edit that file, so any field may be missing or malformed.
namespace ckpt::internal {

Json new_event(std::string_view name, Timestamp time);

// A line that is not JSON gives a value with no fields.
Json parse_event(std::string_view line);

// These return "", or nothing, for a field that is absent or has another type.
std::string text_in(const Json& event, const char* field);
std::optional<double> number_in(const Json& event, const char* field);
std::optional<std::int64_t> step_in(const Json& event);

}  // namespace ckpt::internal
