#include "fs/paths.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

// Past the start of a path, only these count as schemes. A folder's name may well end in a colon.
bool is_common_scheme(const Path& part) {
  constexpr std::array<std::string_view, 14> schemes{
      "s3:",    "s3a:", "gs:", "gcs:",  "az:", "abfs:", "abfss:",
      "wasbs:", "oss:", "r2:", "hdfs:", "hf:", "http:", "https:"};
  return std::ranges::find(schemes, lowercase(part.native())) != schemes.end();
}

// An empty name means the current user.
std::optional<Path> home_of(const std::string& user) {
  if (const char* home = std::getenv("HOME"); user.empty() && home && *home) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(std::size_t{64} << 10);
  if (user.empty()) {
    ::getpwuid_r(::getuid(), &entry, buffer.data(), buffer.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  }
  if (!found || !found->pw_dir || !*found->pw_dir) return std::nullopt;
  return found->pw_dir;
}

std::string user_in(const Path& path) { return path.begin()->native().substr(1); }

[[noreturn]] void refuse_url(const Path& path, std::string_view problem) {
  fail(ErrorCode::invalid_argument,
       "{} {}, but a local path is needed here; give a path on a disk or a mount",
       is_url(path) ? url_text(path) : path.native(), problem);
}

}  // namespace

bool is_url(const Path& path) {
  if (path.empty()) return false;
  if (is_common_scheme(*path.begin()) || path.native().starts_with("rclone:")) return true;
  const std::string text = lowercase(path.native());
  const std::size_t slash = text.find('/');
  // A scheme has at least two characters here. Colons within it are fsspec's, as in "simplecache::s3://".
  return slash != std::string::npos && slash > 2 && text[slash - 1] == ':' && text[0] >= 'a' &&
         text[0] <= 'z' && text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-.:") == slash;
}

std::string url_text(const Path& url) {
  std::string text = url.native();
  const std::size_t colon = text.find(':');
  if (colon == std::string::npos || text.compare(colon, 2, ":/") != 0) return text;
  if (text.compare(colon, 3, "://") != 0) text.insert(colon + 1, "/");
  const std::size_t host = colon + 3, password = text.find(':', host), at = text.find('@', password);
  if (at != std::string::npos && password < text.find('/', host)) text.replace(host, at - host, "***");
  return text;
}

// As in a shell, "~name" is an ordinary name if there is no such user.
bool is_under_home(const Path& path) {
  return path.native().starts_with('~') && (user_in(path).empty() || home_of(user_in(path)));
}

Path expanded(const Path& path) {
  if (is_url(path)) refuse_url(path, "is a URL");
  Path result = path;
  if (is_under_home(path)) {
    const auto home = home_of(user_in(path));
    if (!home) fail(ErrorCode::invalid_argument, "{} starts with ~, but HOME is not set", path.native());
    result = home->native() + path.native().substr(path.begin()->native().size());
  }
  Path start;
  for (const Path& part : result) {
    start /= part;
    if (is_common_scheme(part) && !try_status(real_file_system(), start)) refuse_url(path, "has a URL in it");
  }
  return result;
}

Path normalized(const Path& path) {
  if (path.empty()) fail(ErrorCode::invalid_argument, "the path is empty");
  // A ".." is kept, because after a symbolic link only the kernel knows where it leads.
  Path result;
  for (const Path& part : std::filesystem::absolute(expanded(path))) {
    if (!part.empty() && part != ".") result /= part;
  }
  return result;
}

std::optional<FileStatus> try_status(FileSystem& fs, const Path& path) {
  try {
    const auto status = fs.status(path);
    const bool dangles = status && status->is_symlink && status->inode == 0;
    return dangles ? std::nullopt : status;
  } catch (const SystemError&) {
    return std::nullopt;
  }
}

bool is_same_file(FileSystem& fs, const Path& first, const Path& second) {
  const auto one = try_status(fs, first);
  const auto other = one ? try_status(fs, second) : std::nullopt;
  return other && one->inode == other->inode && one->device == other->device;
}

}  // namespace ckpt::internal
