#include "formats/text/units.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view size_prefixes = "KMGTP";

struct TimeUnit {
  std::int64_t seconds;
  std::array<std::string_view, 5> names;
};

constexpr std::array<TimeUnit, 5> time_units{{{604800, {"w", "wk", "week", "weeks"}},
                                              {86400, {"d", "day", "days"}},
                                              {3600, {"h", "hr", "hrs", "hour", "hours"}},
                                              {60, {"m", "min", "mins", "minute", "minutes"}},
                                              {1, {"s", "sec", "secs", "second", "seconds"}}}};

template <typename Number>
std::optional<Number> parse_all_of(std::string_view text) {
  std::string digits(text.starts_with('+') ? text.substr(1) : text);
  std::erase(digits, '_');
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

std::string_view take(std::string_view& text, std::string_view characters) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(characters));
  text = trim(text.substr(taken.size()));
  return taken;
}

std::string_view take_number(std::string_view& text) { return take(text, "0123456789._"); }
std::string_view take_word(std::string_view& text) {
  return take(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ");
}

// Trims `text`. It also replaces no-break spaces, which text pasted from a web page often has
// before a unit.
std::string normalized_text(std::string_view text) {
  std::string plain(text);
  for (const std::string_view space : {"\u00A0", "\u202F"}) {
    for (std::size_t at = plain.find(space); at != std::string::npos; at = plain.find(space, at))
      plain.replace(at, space.size(), " ");
  }
  return std::string(trim(plain));
}

std::optional<double> size_factor(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const std::size_t power = lowercase(size_prefixes).find(unit.front());
  const std::string_view suffix = unit.substr(1);
  const bool binary = suffix.empty() || suffix == "i" || suffix == "ib";
  if (power == std::string::npos || !(binary || suffix == "b")) return std::nullopt;
  return std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power + 1));
}

}  // namespace

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& character : lower) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
  }
  return lower;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

std::int64_t parse_count(std::string_view text) {
  const auto count = parse_all_of<std::int64_t>(trim(text));
  if (!count || *count < 0) fail(ErrorCode::invalid_argument, "'{}' is not a whole number from 0 up", text);
  return *count;
}

double parse_number(std::string_view text) {
  const auto number = parse_all_of<double>(trim(text));
  if (!number) fail(ErrorCode::invalid_argument, "'{}' is not a number", text);
  return *number;
}

std::uint64_t parse_size(std::string_view text) {
  const std::string lower = lowercase(normalized_text(text));
  std::string_view rest = lower;
  const auto number = parse_all_of<double>(take_number(rest));
  const auto factor = size_factor(rest);
  if (!number || !factor || *number * *factor > 0x1p62) {
    fail(ErrorCode::invalid_argument, "'{}' is not a size such as 500G, 1.5 TiB or 20GB", text);
  }
  return static_cast<std::uint64_t>(std::llround(*number * *factor));
}

std::chrono::seconds parse_duration(std::string_view text) {
  const std::string plain = normalized_text(text);
  if (plain == "0") return {};
  std::string_view rest = plain;
  double seconds = 0;
  bool follows_hours = false;
  do {
    const auto number = parse_all_of<double>(take_number(rest));
    const std::string_view written = take_word(rest);
    // M is months to systemd. Only after hours, as in 1H30M, is it surely minutes.
    if (number && written == "M" && !follows_hours) {
      fail(ErrorCode::invalid_argument,
           "'{}' is ambiguous, because M may mean minutes or months; write {:g}m for minutes, or {:g}d for "
           "months of 30 days",
           text, *number, *number * 30);
    }
    const std::string word = lowercase(written);
    const auto unit = std::ranges::find_if(
        time_units, [&](const TimeUnit& it) { return std::ranges::find(it.names, word) != it.names.end(); });
    if (!number || word.empty() || unit == time_units.end()) {
      fail(ErrorCode::invalid_argument, "'{}' is not a time with a unit, such as 90m, 7d or 1h30m", text);
    }
    seconds += *number * static_cast<double>(unit->seconds);
    follows_hours = unit->names.front() == "h";
  } while (!rest.empty());
  if (seconds > 1e11) fail(ErrorCode::invalid_argument, "'{}' is too long a time", text);
  return std::chrono::seconds(std::llround(seconds));
}

std::string format_size(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double scaled = static_cast<double>(bytes) / 1024;
  std::size_t power = 0;
  for (; scaled >= 1024 && power + 1 < size_prefixes.size(); ++power) scaled /= 1024;
  return fmt::format("{:.1f} {}iB", scaled, size_prefixes[power]);
}

std::string format_exact_size(std::uint64_t bytes) {
  std::string shortest = fmt::format("{} B", bytes);
  std::uint64_t smallest = bytes;
  for (const std::uint64_t base : {1024, 1000}) {
    std::uint64_t scaled = bytes;
    for (std::size_t power = 0; power < size_prefixes.size() && scaled % base == 0; ++power) {
      scaled /= base;
      if (scaled >= smallest) continue;
      smallest = scaled;
      shortest = fmt::format("{} {}{}B", scaled, size_prefixes[power], base == 1024 ? "i" : "");
    }
  }
  return shortest;
}

std::string format_duration(std::chrono::seconds duration) {
  std::string text;
  std::int64_t rest = duration.count();
  for (const TimeUnit& unit : time_units) {
    if (unit.names.front() == "w" || rest < unit.seconds) continue;
    text += fmt::format("{}{}", rest / unit.seconds, unit.names.front());
    rest %= unit.seconds;
  }
  return text.empty() ? "0s" : text;
}

}  // namespace ckpt::internal
