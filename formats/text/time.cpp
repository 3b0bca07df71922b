#include "formats/text/time.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "formats/text/units.hpp"

namespace ckpt::internal {

namespace chrono = std::chrono;

std::string format_timestamp(Timestamp timestamp) {
  const auto midnight = chrono::floor<chrono::days>(timestamp);
  const chrono::year_month_day date(midnight);
  const chrono::hh_mm_ss time(timestamp - midnight);
  return fmt::format("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}.{:06}Z", static_cast<int>(date.year()),
                     static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()),
                     time.hours().count(), time.minutes().count(), time.seconds().count(),
                     time.subseconds().count());
}

std::optional<Timestamp> parse_timestamp(std::string_view text) {
  constexpr std::string_view pattern = "0000-00-00T00:00:00.000000Z";
  if (text.size() != pattern.size()) return std::nullopt;
  const auto number = [&](std::size_t first, std::size_t digits) {
    int value = 0;
    for (const char digit : text.substr(first, digits)) value = value * 10 + (digit & 0xF);
    return value;
  };
  const chrono::year_month_day date = chrono::year(number(0, 4)) / number(5, 2) / number(8, 2);
  if (!date.ok()) return std::nullopt;
  const Timestamp timestamp = chrono::sys_days(date) + chrono::hours(number(11, 2)) +
                              chrono::minutes(number(14, 2)) + chrono::seconds(number(17, 2)) +
                              chrono::microseconds(number(20, 6));
  if (format_timestamp(timestamp) != text) return std::nullopt;
  return timestamp;
}

std::optional<Timestamp> parse_loose_timestamp(std::string text) {
  if (text.size() < 19) return std::nullopt;
  text[10] = 'T';
  const std::size_t zone = std::min(text.find_first_of("Z+-", 19), text.size());
  std::string fraction(zone > 20 ? trim(std::string_view(text).substr(20, zone - 20)) : "");
  fraction.resize(6, '0');
  const auto time = parse_timestamp(fmt::format("{}.{}Z", text.substr(0, 19), fraction));
  if (!time || zone == text.size() || text[zone] == 'Z') return time;
  std::string offset(trim(std::string_view(text).substr(zone + 1)));
  if (offset.size() == 2) offset += "00";
  if (offset.size() == 4) offset.insert(2, ":");
  const auto shift = parse_timestamp(fmt::format("1970-01-01T{}:00.000000Z", offset.substr(0, 5)));
  return shift ? std::optional(*time + (text[zone] == '-' ? 1 : -1) * shift->time_since_epoch())
               : std::nullopt;
}

}  // namespace ckpt::internal
