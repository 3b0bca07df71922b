#include "formats/native/sealed_json.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/time.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t max_members = 10'000;

std::string seal_of(std::string_view body) {
  return fmt::format("  \"checksum\": \"{}\"\n}}\n", to_hex(checksum_of(bytes_of(body))));
}

// This check runs before the JSON parser, which has no limits of its own and takes quadratic time on one huge
// object.
void check_nesting(std::string_view text, ErrorCode code) {
  std::vector<std::size_t> members{0};
  bool in_string = false;
  for (std::size_t position = 0; position < text.size(); ++position) {
    const char character = text[position];
    if (in_string) {
      if (character == '\\') ++position;
      in_string = character != '"';
    } else if (character == '"') {
      in_string = true;
    } else if (character == '{' || character == '[') {
      if (members.size() > limits::json_depth)
        fail(code, "it is nested deeper than {} levels", limits::json_depth);
      members.push_back(0);
    } else if ((character == '}' || character == ']') && members.size() > 1) {
      members.pop_back();
    } else if (character == ':' && ++members.back() > max_members) {
      fail(code, "an object in it has more than {} members", max_members);
    }
  }
}

void check_limits(std::string_view text, ErrorCode code) {
  if (text.size() > limits::json_bytes) fail(code, "it is larger than {} bytes", limits::json_bytes);
  check_nesting(text, code);
}

void check_support(const Json& json, std::string_view format) {
  if (json.at("format") != format) fail(ErrorCode::damaged, "it is not a {} file", format);
  if (json.at("version") != format_version) {
    fail(ErrorCode::unsupported, "it has format version {}; use a newer libckpt",
         dump(json.at("version"), -1));
  }
  const auto is_known = [](const Json& feature) {
    return feature == Json(missing_values_feature) || feature == Json(held_divergence_feature) ||
           feature == Json(mirror_feature) || feature == Json(skipped_data_feature);
  };
  if (!std::ranges::all_of(array_from_json(json.at("features")), is_known)) {
    fail(ErrorCode::unsupported, "it needs the features {}; use a newer libckpt",
         dump(json.at("features"), -1));
  }
}

}  // namespace

bool has_feature(const Json& sealed, std::string_view feature) {
  return std::ranges::any_of(sealed.at("features"), [&](const Json& it) { return it == Json(feature); });
}

std::string seal(std::string_view format, const Json& fields) {
  Json json{{"format", format}, {"version", format_version}, {"features", Json::array()}};
  json.update(fields);
  std::string text = dump(json);
  text.replace(text.size() - 2, 2, ",\n");
  text += seal_of(text);
  with_context(format, [&] { check_limits(text, ErrorCode::invalid_argument); });
  return text;
}

void unseal(std::string_view text, std::string_view format, const std::function<void(const Json&)>& read) {
  static const std::size_t seal_bytes = seal_of("").size();
  if (text.size() < seal_bytes || !text.ends_with(seal_of(text.substr(0, text.size() - seal_bytes)))) {
    fail(ErrorCode::damaged, "it does not match its checksum");
  }
  check_limits(text, ErrorCode::damaged);
  try {
    const Json json = Json::parse(text);
    check_support(json, format);
    read(json);
  } catch (const Json::exception& error) {
    fail(ErrorCode::damaged, "it is malformed ({})", error.what());
  }
}

std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json number_to_json(double number) {
  if (std::isfinite(number)) return number;
  if (std::isnan(number)) return "NaN";
  return number > 0 ? "Infinity" : "-Infinity";
}

double number_from_json(const Json& json) {
  if (json.is_number()) return json.get<double>();
  if (json == "NaN") return std::numeric_limits<double>::quiet_NaN();
  if (json == "Infinity") return std::numeric_limits<double>::infinity();
  if (json == "-Infinity") return -std::numeric_limits<double>::infinity();
  fail(ErrorCode::damaged, "it has a {} where a number belongs", json.type_name());
}

Json metrics_to_json(const Metrics& metrics) {
  Json json = Json::object();
  for (const auto& [name, value] : metrics) json[name] = number_to_json(value);
  return json;
}

Metrics metrics_from_json(const Json& json) {
  Metrics metrics;
  for (const auto& [name, value] : json.get_ref<const Json::object_t&>())
    metrics[name] = number_from_json(value);
  return metrics;
}

std::int64_t count_from_json(const Json& json) {
  if (!json.is_number_unsigned() || json.get<std::int64_t>() < 0) {
    fail(ErrorCode::damaged, "it has {} where a count belongs", dump(json, -1).substr(0, 40));
  }
  return json.get<std::int64_t>();
}

const Json& array_from_json(const Json& json) {
  if (!json.is_array()) fail(ErrorCode::damaged, "it has a {} where an array belongs", json.type_name());
  return json;
}

Timestamp timestamp_from_json(const Json& json) {
  const auto timestamp = parse_timestamp(json.get_ref<const std::string&>());
  if (!timestamp) fail(ErrorCode::damaged, "it has a malformed timestamp");
  return *timestamp;
}

}  // namespace ckpt::internal
