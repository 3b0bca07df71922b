#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"

// JSON files that carry their format, version, required features and own checksum.
namespace ckpt::internal {

using Json = nlohmann::ordered_json;

std::string seal(std::string_view format, const Json& fields);

// Checks the seal and hands the fields to `read`. A missing or mistyped field throws ErrorCode::damaged.
void unseal(std::string_view text, std::string_view format, const std::function<void(const Json&)>& read);

// Bytes that are not UTF-8 become U+FFFD. A negative indent gives one line.
std::string dump(const Json& json, int indent = 2);

// Non-finite numbers are the strings "NaN", "Infinity" and "-Infinity".
Json number_to_json(double number);
double number_from_json(const Json& json);

Json metrics_to_json(const Metrics& metrics);
Metrics metrics_from_json(const Json& json);

// Unlike get<>(), these refuse fractions and numbers out of range.
std::int64_t count_from_json(const Json& json);
const Json& array_from_json(const Json& json);
Timestamp timestamp_from_json(const Json& json);

}  // namespace ckpt::internal
