#include <algorithm>
#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/time.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view aside_format = "libckpt rollback";

Aside parse_aside(const Path& folder, std::string_view text) {
  Aside aside{folder};
  unseal(text, aside_format, [&](const Json& json) {
    aside = {folder,
             timestamp_from_json(json.at("time")),
             json.at("series"),
             json.at("pattern"),
             {count_from_json(json.at("epoch")), count_from_json(json.at("step"))},
             json.at("names"),
             json.at("undo"),
             json.at("coming_back")};
  });
  if (!std::ranges::all_of(aside.names, is_plain_name)) fail(ErrorCode::damaged, "it names a file elsewhere");
  return aside;
}

}  // namespace

std::vector<Aside> ForeignRun::asides() const {
  const Path root = context.directory / asides_name;
  const auto is_real_folder = [&](const Path& path) {
    const auto status = context.fs->status(path);
    return status && status->type == FileType::directory && !status->is_symlink;
  };
  std::vector<Aside> found;
  for (const std::string& name : is_real_folder(root) ? context.fs->list(root) : std::vector<std::string>()) {
    const Path record = root / name / aside_record_name;
    if (const auto text =
            is_real_folder(root / name) ? read_file(*context.fs, record, limits::json_bytes) : std::nullopt)
      found.push_back(with_context(record.native(), [&] { return parse_aside(root / name, *text); }));
  }
  std::ranges::sort(found, {}, &Aside::folder);
  return found;
}

void ForeignRun::store(const Aside& aside) const {
  create_directories(*context.fs, aside.folder);
  replace_file(*context.fs, aside.folder / aside_record_name,
               seal(aside_format, {{"time", format_timestamp(aside.time)},
                                   {"series", aside.series},
                                   {"pattern", aside.pattern},
                                   {"epoch", aside.place.first},
                                   {"step", aside.place.second},
                                   {"names", aside.names},
                                   {"undo", aside.is_undo},
                                   {"coming_back", aside.is_coming_back}}));
}

}  // namespace ckpt::internal
