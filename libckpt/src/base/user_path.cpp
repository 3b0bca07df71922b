#include "base/user_path.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"

namespace ckpt::internal {
namespace {

Path taken_literally(const Path& given) { return normalized(Path(".") / given); }

bool holds_run_or_checkpoint(const Path& directory) {
  const auto status = try_status(real_file_system(), directory);
  if (!status || status->type != FileType::directory) return false;
  return std::ranges::any_of(real_file_system().list(directory), [](const std::string& name) {
    return is_store_file(name) || step_in_name(name) || name == manifest_name;
  });
}

bool has_file_literally(const Path& given) {
  const auto status = try_status(real_file_system(), given);
  return status && (status->type != FileType::directory || !real_file_system().list(given).empty());
}

Path found_literally(const Path& given, const Log& log) {
  Path found = taken_literally(given);
  if (is_url(given)) {
    log.warn("{} is a URL, but the local path {} exists and is used; nothing goes to or comes from that URL",
             given.native(), found.native());
  } else {
    log.warn("{} means {}, but {} exists and is used; move it there, or give its full path", given.native(),
             expanded(given).native(), found.native());
  }
  return found;
}

}  // namespace

// A folder with other files in it is not enough here: the user's script may have made it for its own logs.
Path directory_to_write(const Path& given, const Log& log) {
  const bool is_stray = (is_url(given) || is_under_home(given)) && holds_run_or_checkpoint(given);
  if (is_stray) return found_literally(given, log);
  if (is_url(given)) {
    fail(ErrorCode::invalid_argument,
         "{0} is a URL, and a run is saved to a local directory; give one, and add mirror=\"{0}\"",
         url_text(given));
  }
  return normalized(given);
}

Path path_to_read(const Path& given, const Log& log) {
  FileSystem& fs = real_file_system();
  if (!(is_url(given) || is_under_home(given)) || !try_status(fs, given)) return expanded(given);
  const bool is_stray = is_url(given) || holds_run_or_checkpoint(given) || !try_status(fs, expanded(given));
  return is_stray ? found_literally(given, log) : expanded(given);
}

Path path_or_url_to_read(const Path& given, const Log& log) {
  return is_url(given) && !has_file_literally(given) ? given : path_to_read(given, log);
}

}  // namespace ckpt::internal
