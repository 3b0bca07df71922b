#include "pipeline/missing_values.hpp"

#include <fmt/ranges.h>

#include <ranges>
#include <vector>

#include "formats/text/escape.hpp"
#include "formats/tree/tagged.hpp"

namespace ckpt::internal {

MissingValues missing_values(const Map& state) {
  MissingValues reasons;
  for (const auto& [name, part] : state) {
    for_each_tagged(part, to_string(name), missing_tag, [&](const std::string& path, const Value& reason) {
      reasons[path] = reason.get_if<std::string>() ? reason.as<std::string>() : describe(reason);
    });
  }
  return reasons;
}

std::string describe_missing(const MissingValues& missing) {
  constexpr std::size_t most_named = 3;
  std::vector<std::string> items;
  for (const auto& [path, reason] : missing | std::views::take(most_named))
    items.push_back(fmt::format("{} ({})", path, reason));
  if (missing.size() > most_named) items.push_back(fmt::format("and {} more", missing.size() - most_named));
  return escape_for_terminal(fmt::to_string(fmt::join(items, ", ")));
}

}  // namespace ckpt::internal
