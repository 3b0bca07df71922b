#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/retention.hpp"

// A policy as names and text, which is how files, flags and messages deal with it.
namespace ckpt::internal {

struct Setting {
  std::string_view name;
  std::string_view value_name;  // "N" for a count
  std::string_view help;
  std::optional<std::string> (*get)(const Retention&);
  void (*set)(Retention&, std::string_view text);  // throws ErrorCode::invalid_argument
};

std::span<const Setting> all_settings();

// Dashes may stand for underscores. Throws ErrorCode::invalid_argument, with the names there are.
const Setting& setting_named(std::string_view name);

using Settings = std::map<std::string, std::string, std::less<>>;

Settings to_settings(const Retention& policy);
Retention from_settings(const Settings& settings);

// `base`, with whatever `changes` sets.
Retention overridden(const Retention& base, const Retention& changes);

}  // namespace ckpt::internal
