#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// A pattern is a name with the fields {step}, {epoch} and {rank}, and with * for any text. A field may have a
// format, as in {step:06d}, so that users can pass the trainer's own format string.
namespace ckpt::internal {

struct PatternMatch {
  std::optional<std::int64_t> step{};
  std::optional<std::int64_t> epoch{};
  std::optional<std::int64_t> rank{};
  std::string wildcards{};  // The text that the asterisks stand for.
};

// Throws ErrorCode::invalid_argument unless a user may give this pattern.
void check_pattern(std::string_view pattern);

enum class Widths : std::uint8_t { ignored, exact };  // Whether {step:06} needs six digits.

std::optional<PatternMatch> match_pattern(std::string_view name, std::string_view pattern,
                                          Widths widths = Widths::ignored);

// Returns the pattern without its formats, and with `wildcards` in place of its asterisk.
std::string series_of_pattern(std::string_view pattern, std::string_view wildcards = "*");

// Returns a pattern that matches the names of the series, if there is one. It may match other names too.
std::optional<std::string> pattern_for(std::string_view series);

// Parses the digits at the start of `text`, and removes them from it.
std::optional<std::int64_t> take_count(std::string_view& text);

}  // namespace ckpt::internal
