#include "store/reference.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {

Reference::Reference(std::string_view text) : text_(text), name_(trim(text)) {
  while (name_.ends_with('/')) name_.pop_back();
  lowercase_name_ = lowercase(name_);
}

std::optional<std::int64_t> Reference::step() const {
  const std::string_view digits =
      std::string_view(lowercase_name_).substr(lowercase_name_.starts_with("step-") ? 5 : 0);
  if (digits.empty() || digits.find_first_not_of("0123456789_") != std::string_view::npos)
    return std::nullopt;
  return parse_count(digits);
}

bool Reference::is_keyword_or_step() const {
  return is_latest() || is_best() || name_.find_first_not_of("0123456789") == std::string::npos;
}

std::vector<std::size_t> Reference::select(std::span<const Candidate> line, const Retention& policy) const {
  std::vector<std::size_t> positions;
  if (is_latest()) {
    if (!line.empty()) positions.push_back(line.size() - 1);
  } else if (is_best()) {
    positions = rank(line, policy);
    positions.resize(std::min<std::size_t>(positions.size(), 1));
  } else if (const auto wanted = step()) {
    for (std::size_t position = 0; position < line.size(); ++position) {
      if (line[position].step == *wanted) positions.push_back(position);
    }
  }
  return positions;
}

void Reference::fail_not_found(const Path& directory) const {
  fail(ErrorCode::not_found, "{} has no checkpoint '{}'; give a step, an id, latest or best",
       directory.native(), text_);
}

}  // namespace ckpt::internal
