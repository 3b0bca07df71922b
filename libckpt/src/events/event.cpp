#include "events/event.hpp"

#include <exception>

#include "formats/native/limits.hpp"
#include "formats/text/time.hpp"

namespace ckpt::internal {

Json parse_event(std::string_view line) {
  return Json::parse(
      line, [](int depth, auto /*what*/, Json& /*value*/) { return depth < limits::json_depth; }, false);
}

Json new_event(std::string_view name, Timestamp time) {
  return {{"time", format_timestamp(time)}, {"event", name}};
}

std::string text_in(const Json& event, const char* field) {
  return event.contains(field) && event[field].is_string() ? event[field].get<std::string>() : "";
}

std::optional<double> number_in(const Json& event, const char* field) {
  try {
    if (event.contains(field) && !event[field].is_null()) return number_from_json(event[field]);
  } catch (const std::exception&) {
    // Ignored: the field is not a number.
  }
  return std::nullopt;
}

std::optional<std::int64_t> step_in(const Json& event) {
  const double step = number_in(event, "step").value_or(-1);
  return step >= 0 && step < 1e18 ? std::optional(static_cast<std::int64_t>(step)) : std::nullopt;
}

std::optional<Window> window_in(const Json& event) {
  try {
    const Windows windows = windows_in(event);
    return windows.empty() ? std::nullopt : std::optional(windows.front());
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace ckpt::internal
