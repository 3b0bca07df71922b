#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/retention.hpp"

// Converts a policy to and from names and text values, which is the form that files, flags and messages use.
namespace ckpt::internal {

// Describes one field of Retention, and reads and writes it as text.
struct Setting {
  std::string_view name;
  std::string_view value_name;  // The value's placeholder in help text, such as "N" for a count.
  std::string_view help;
  std::optional<std::string> (*get)(const Retention&);
  // Throws ErrorCode::invalid_argument if the text is not a valid value.
  void (*set)(Retention&, std::string_view text);
};

std::span<const Setting> all_settings();

// Finds a setting by name. Dashes may stand for underscores. For an unknown name, it throws
// ErrorCode::invalid_argument with a list of the valid ones.
const Setting& setting_named(std::string_view name);

using Settings = std::map<std::string, std::string, std::less<>>;

Settings to_settings(const Retention& policy);
Retention from_settings(const Settings& settings);

// Returns `base` with each setting that `changes` sets replaced.
Retention overridden(const Retention& base, const Retention& changes);

}  // namespace ckpt::internal
