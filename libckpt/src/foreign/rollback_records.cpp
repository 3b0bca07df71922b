#include <algorithm>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/time.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view rollback_format = "libckpt rollback";

RollbackRecord parse_rollback_record(const Path& folder, std::string_view text) {
  RollbackRecord record{folder};
  unseal(text, rollback_format, [&](const Json& json) {
    record = {folder,
              timestamp_from_json(json.at("time")),
              json.at("series"),
              json.at("pattern"),
              {count_from_json(json.at("epoch")), count_from_json(json.at("step"))},
              json.at("names"),
              json.at("undo"),
              json.at("coming_back")};
    if (json.contains("pointers")) json.at("pointers").get_to(record.pointers);
  });
  if (!std::ranges::all_of(record.names, is_plain_name) ||
      !std::ranges::all_of(record.pointers | std::views::keys, is_plain_name))
    fail(ErrorCode::damaged, "it names a file outside the run's folder");
  return record;
}

}  // namespace

std::vector<RollbackRecord> ForeignRun::rollbacks() const {
  const Path root = home().directory / rollbacks_folder_name;
  const auto is_real_folder = [&](const Path& path) {
    const auto status = context.fs->status(path);
    return status && status->type == FileType::directory && !status->is_symlink;
  };
  std::vector<RollbackRecord> found;
  for (const std::string& name : is_real_folder(root) ? context.fs->list(root) : std::vector<std::string>()) {
    const Path record_file = root / name / rollback_record_name;
    if (const auto text = is_real_folder(root / name)
                              ? read_file(*context.fs, record_file, limits::json_bytes)
                              : std::nullopt)
      found.push_back(
          with_context(record_file.native(), [&] { return parse_rollback_record(root / name, *text); }));
  }
  std::ranges::sort(found, {}, &RollbackRecord::folder);
  return found;
}

void ForeignRun::store(const RollbackRecord& record) const {
  create_directories(*context.fs, record.folder, Owner::directory);
  replace_file(*context.fs, record.folder / rollback_record_name,
               seal(rollback_format, {{"time", format_timestamp(record.time)},
                                      {"series", record.series},
                                      {"pattern", record.pattern},
                                      {"epoch", record.place.first},
                                      {"step", record.place.second},
                                      {"names", record.names},
                                      {"undo", record.is_undo},
                                      {"coming_back", record.is_being_undone},
                                      {"pointers", record.pointers}}));
}

}  // namespace ckpt::internal
