#include "foreign/pattern.hpp"

#include <algorithm>
#include <charconv>

#include "formats/fail.hpp"
#include "formats/text/escape.hpp"

namespace ckpt::internal {
namespace {

constexpr int max_wildcards = 3;

struct Field {
  std::string_view name;
  std::optional<std::int64_t> PatternMatch::* count;
  std::size_t width;  // It is 0 if the field has no format.
};

// Removes a field from the start of `pattern`, if there is one.
std::optional<Field> take_field(std::string_view& pattern) {
  const std::size_t end = pattern.find('}');
  if (!pattern.starts_with('{') || end == std::string_view::npos) return std::nullopt;
  const std::size_t colon = std::min(end, pattern.find(':'));
  const std::string_view name = pattern.substr(1, colon - 1);
  const auto count = name == "step"    ? &PatternMatch::step
                     : name == "epoch" ? &PatternMatch::epoch
                     : name == "rank"  ? &PatternMatch::rank
                                       : nullptr;
  if (!count) return std::nullopt;
  std::string_view format = pattern.substr(std::min(colon + 1, end));
  pattern.remove_prefix(end + 1);
  return Field{name, count, static_cast<std::size_t>(take_count(format).value_or(0))};
}

bool match_rest(std::string_view name, std::string_view pattern, Widths widths, PatternMatch& found) {
  while (!pattern.empty() && pattern[0] != '*') {
    if (const auto field = take_field(pattern)) {
      const std::size_t before = name.size();
      found.*field->count = take_count(name);
      if (!(found.*field->count)) return false;
      if (widths == Widths::exact && field->width > 0 && before - name.size() != field->width) return false;
    } else if (name.starts_with(pattern[0])) {
      name.remove_prefix(1);
      pattern.remove_prefix(1);
    } else {
      return false;
    }
  }
  if (pattern.empty()) return name.empty();
  for (std::size_t skipped = 0; skipped <= name.size(); ++skipped) {
    if (!match_rest(name.substr(skipped), pattern.substr(1), widths, found)) continue;
    found.wildcards.insert(0, name.substr(0, skipped));
    return true;
  }
  return false;
}

}  // namespace

std::optional<std::int64_t> take_count(std::string_view& text) {
  const std::size_t length = std::min(text.find_first_not_of("0123456789"), text.size());
  std::int64_t count = 0;
  if (length == 0 || std::from_chars(text.data(), text.data() + text.size(), count).ec != std::errc())
    return std::nullopt;
  text.remove_prefix(length);
  return count;
}

void check_pattern(std::string_view pattern) {
  bool has_count = false, has_fault = std::ranges::count(pattern, '*') > max_wildcards;
  for (std::string_view rest = pattern; !rest.empty();) {
    if (const auto field = take_field(rest)) {
      has_count |= field->count != &PatternMatch::rank;
    } else {
      has_fault |= rest[0] == '{' || (rest[0] == '/' && rest.size() > 1);
      rest.remove_prefix(1);
    }
  }
  if (has_count && !has_fault) return;
  fail(ErrorCode::invalid_argument,
       "the pattern '{}' must be the name of a file or a folder, with {{step}} or {{epoch}} in it. It may "
       "also have {{rank}}, and at most three *",
       pattern);
}

std::optional<PatternMatch> match_pattern(std::string_view name, std::string_view pattern, Widths widths) {
  if (pattern.ends_with('/')) pattern.remove_suffix(1);
  PatternMatch found;
  return match_rest(name, pattern, widths, found) ? std::optional(std::move(found)) : std::nullopt;
}

std::string series_of_pattern(std::string_view pattern, std::string_view wildcards) {
  std::string series;
  while (!pattern.empty() && pattern != "/") {
    if (const auto field = take_field(pattern)) {
      series += fmt::format("{{{}}}", field->name);
    } else {
      series += pattern[0] == '*' ? wildcards : pattern.substr(0, 1);
      pattern.remove_prefix(1);
    }
  }
  return series;
}

std::optional<std::string> pattern_for(std::string_view series) {
  // A pattern has no way to spell a brace, and what is shown as an escape could not be pasted.
  const bool is_shown_as_it_is = escape_for_terminal(series) == series;
  std::string pattern;
  for (std::size_t at = 0; at < series.size(); ++at) {
    const std::string_view rest = series.substr(at);
    const bool is_brace = rest[0] == '{' && !rest.starts_with("{step}") && !rest.starts_with("{epoch}");
    const bool is_printable = is_shown_as_it_is || (rest[0] >= ' ' && rest[0] <= '~');
    const char next = is_printable && !is_brace ? rest[0] : '*';
    if (next != '*' || !pattern.ends_with('*')) pattern += next;
  }
  return std::ranges::count(pattern, '*') <= max_wildcards ? std::optional(pattern) : std::nullopt;
}

}  // namespace ckpt::internal
