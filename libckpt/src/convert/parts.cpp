#include "convert/parts.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <utility>

#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

Map select_within(const Map& entries, const std::string& prefix, const std::vector<std::string>& only,
                  std::set<std::string>& used) {
  Map selected;
  for (const auto& [key, value] : entries) {
    const std::string path = prefix + to_string(key) + ".";
    bool is_chosen = false, holds_choice = false;
    for (const std::string& name : only) {
      const bool has_wildcards = name.find_first_of("*?[") != std::string::npos;
      if (path.starts_with(name + ".") ||
          (has_wildcards && fnmatch((name + ".*").c_str(), path.c_str(), 0) == 0)) {
        is_chosen = true;
        used.insert(name);
      }
      holds_choice |= has_wildcards || name.starts_with(path);
    }
    if (is_chosen) {
      selected.set(key, value);
      // Another name may mean something inside it.
      if (holds_choice && entries_in(value)) select_within(*entries_in(value), path, only, used);
    } else if (holds_choice && entries_in(value)) {
      if (Map inner = select_within(*entries_in(value), path, only, used); inner.size() > 0)
        selected.set(key, std::move(inner));
    }
  }
  return selected;
}

}  // namespace

Map select_parts(const Map& state, const std::vector<std::string>& only, const std::string& id) {
  if (only.empty()) return state;
  std::set<std::string> used;
  Map selected = select_within(state, "", only, used);
  for (const std::string& name : only) {
    if (used.contains(name)) continue;
    std::vector<std::string> parts;
    for (const auto& [key, value] : state) parts.push_back(to_string(key));
    parts.resize(std::min<std::size_t>(parts.size(), 20));
    fail(ErrorCode::not_found, "{} has no '{}'; it has {}", id, name, fmt::join(parts, ", "));
  }
  return selected;
}

}  // namespace ckpt::internal
