#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"

// A sealed JSON file starts with its format, version and required features, and ends with its own checksum.
namespace ckpt::internal {

using Json = nlohmann::ordered_json;

// A checkpoint with this feature must not displace the last one without it, which release 0.1.0 can't know.
inline constexpr std::string_view missing_values_feature = "missing-values";
// A state with this feature holds a checkpoint for an earlier divergence, by a rule that 0.1.0 does not have.
inline constexpr std::string_view held_divergence_feature = "held-divergence";
// A state with this feature keeps checkpoints until they have reached a mirror, which 0.1.0 would delete.
inline constexpr std::string_view mirror_feature = "mirror";
// A manifest or a state with this feature has windows of data to leave out, which 0.1.0 would train on.
inline constexpr std::string_view skipped_data_feature = "skipped-data";
bool has_feature(const Json& sealed, std::string_view feature);

// Returns the text of a sealed file that holds `fields`. They may include its `features`.
std::string seal(std::string_view format, const Json& fields);

// Verifies the checksum, format and version, and passes the fields to `read`. Throws ErrorCode::damaged if a
// field that `read` asks for is missing or has the wrong type.
void unseal(std::string_view text, std::string_view format, const std::function<void(const Json&)>& read);

// Returns `json` as text. Bytes that are not UTF-8 become U+FFFD. A negative indent gives a single line.
std::string dump(const Json& json, int indent = 2);

// JSON has no non-finite numbers, so they are stored as the strings "NaN", "Infinity" and "-Infinity".
Json number_to_json(double number);
double number_from_json(const Json& json);

Json metrics_to_json(const Metrics& metrics);
Metrics metrics_from_json(const Json& json);

// These throw ErrorCode::damaged for a malformed value. Json::get() would accept a fraction or a number out
// of range as a count.
std::int64_t count_from_json(const Json& json);
const Json& array_from_json(const Json& json);
Timestamp timestamp_from_json(const Json& json);

}  // namespace ckpt::internal
