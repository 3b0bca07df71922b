#include "describe.hpp"

#include <algorithm>

#include "formats/text/time.hpp"

namespace ckpt::cli {

std::string short_time(Timestamp timestamp) {
  return internal::format_timestamp(timestamp).substr(0, 19).replace(10, 1, " ");
}

std::string count_text(const CheckpointInfo& info, std::string_view field, std::int64_t count) {
  const bool is_known = (info.metadata || field == "step") && std::ranges::count(info.unknown, field) == 0;
  return is_known ? std::to_string(count) : "-";
}

std::string standing(const CheckpointInfo& info) {
  std::string text(name_of(info.status));
  if (info.metadata && !info.metadata->finite) text += ", not finite";
  if (info.metadata && !info.metadata->suspect.empty()) text += ", suspect";
  if (info.pinned) text += ", pinned";
  if (info.copied_in) text += ", copied in";
  if (!info.live && !info.copied_in && (info.status != Status::incomplete || !info.series.empty()))
    text += ", rolled back";
  return text;
}

}  // namespace ckpt::cli
