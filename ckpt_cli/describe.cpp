#include "describe.hpp"

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "api/text.hpp"

namespace ckpt::cli {

std::string short_time(Timestamp timestamp) {
  return internal::format_timestamp(timestamp).substr(0, 19).replace(10, 1, " ");
}

bool is_measurement(const internal::Json& event) {
  const std::string name = internal::text_in(event, "event");
  return name == "step" || name == "readings";
}

bool is_restart(const internal::Json& event) {
  return internal::text_in(event, "event") == "resumed" &&
         internal::text_in(event, "detail") != internal::within_trainer;
}

EventText describe_event(const internal::Json& event) {
  using internal::text_in;
  const auto time = internal::parse_timestamp(text_in(event, "time"));
  const auto step = internal::step_in(event);
  std::string detail = text_in(event, "id");
  const auto add = [&](const std::string& text) {
    detail += (detail.empty() || text.empty() ? "" : ", ") + text;
  };
  add(text_in(event, "detail"));
  if (const auto loss = internal::number_in(event, "loss")) add(fmt::format("loss={:.5g}", *loss));
  if (event.contains("metrics") && event["metrics"].is_object()) {
    for (const auto& [name, value] : event["metrics"].items())
      add(fmt::format("{}={:.5g}", name, internal::number_in(event["metrics"], name.c_str()).value_or(0)));
  }
  if (const double used = internal::number_in(event, "memory_used").value_or(-1); used >= 0 && used < 1e18)
    add("RAM " + internal::format_size(static_cast<std::uint64_t>(used)));
  return {time ? short_time(*time) : "-", text_in(event, "event"), step ? std::to_string(*step) : "", detail};
}

std::string count_text(const CheckpointInfo& info, std::string_view field, std::int64_t count) {
  const bool is_known = (info.metadata || field == "step") && std::ranges::count(info.unknown, field) == 0;
  return is_known ? std::to_string(count) : "-";
}

std::string status_text(const CheckpointInfo& info) {
  std::string text(name_of(info.status));
  if (info.metadata && !info.metadata->finite) text += ", not finite";
  if (info.metadata && !info.metadata->suspect.empty()) text += ", suspect";
  if (info.metadata && info.metadata->mid_step) text += ", mid-step";
  if (info.best) text += ", best";
  if (info.pinned) text += ", pinned";
  if (info.copied_in) text += ", copied in";
  if (!info.live && !info.copied_in && (info.status != Status::incomplete || !info.series.empty()))
    text += ", rolled back";
  return text;
}

}  // namespace ckpt::cli
