#include "describe.hpp"

#include "formats/text/time.hpp"

namespace ckpt::cli {

std::string short_time(Timestamp timestamp) {
  return internal::format_timestamp(timestamp).substr(0, 19).replace(10, 1, " ");
}

std::string standing(const CheckpointInfo& info) {
  std::string text(name_of(info.status));
  if (info.metadata && !info.metadata->finite) text += ", not finite";
  if (info.metadata && !info.metadata->suspect.empty()) text += ", suspect";
  if (info.pinned) text += ", pinned";
  if (info.copied_in) text += ", copied in";
  if (!info.live && !info.copied_in && info.status != Status::incomplete) text += ", rolled back";
  return text;
}

}  // namespace ckpt::cli
