#include "base/names.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstddef>

#include "formats/native/manifest.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view tuning_backup_stem = "before_tuning";

// Removes "<prefix><digits>" from the front of `name`, and returns the number.
std::optional<std::int64_t> take_numbered(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
  if (error != std::errc() || number < 0) return std::nullopt;
  name.remove_prefix(static_cast<std::size_t>(end - name.data()));
  return number;
}

}  // namespace

std::string folder_name(std::int64_t step, int attempt, std::string_view suffix) {
  const std::string first = fmt::format("step-{:08}{}{}", step, suffix.empty() ? "" : "-", suffix);
  return attempt == 1 ? first : fmt::format("{}-{}", first, attempt);
}

std::optional<std::int64_t> step_in_name(std::string_view name) {
  const auto step = take_numbered(name, "step-");
  if (name.starts_with('-') &&
      std::min(name.find_first_not_of("0123456789abcdef", 1), name.size()) == 1 + suffix_digits)
    name.remove_prefix(1 + suffix_digits);
  take_numbered(name, "-");
  return name.empty() ? step : std::nullopt;
}

std::string tuning_backup_name() { return fmt::format("{}.{}.tmp", tuning_backup_stem, random_hex()); }

bool is_store_file(std::string_view name) {
  return name == policy_name || name == state_name || name == store_lock_name || name == writer_lock_name ||
         is_stale_temporary(name);
}

bool is_stale_temporary(std::string_view name) {
  return is_temporary_of(name, state_name) || is_temporary_of(name, policy_name) ||
         is_temporary_of(name, writer_name) || is_temporary_of(name, sizes_name) ||
         is_temporary_of(name, events_name) || is_temporary_of(name, tuning_backup_stem) ||
         is_temporary_of(name, mirror_record_name);
}

bool is_checkpoint_file(std::string_view name) {
  if (take_numbered(name, "rank-"))
    return take_numbered(name, "-") ? name == ".data" : name == ".data" || name == ".index";
  return name == manifest_name || name == origin_name || name == metrics_name ||
         is_temporary_of(name, manifest_name) || is_temporary_of(name, metrics_name);
}

}  // namespace ckpt::internal
