#include "mirror/address.hpp"

#include <algorithm>
#include <map>
#include <string_view>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "fs/paths.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view address_forms =
    "a mirror is a directory, s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or rclone:NAME:PATH";

void drop_last_slashes(std::string& path) {
  while (path.size() > 1 && path.ends_with('/') && !path.ends_with(":/")) path.pop_back();
}

// The address is not repeated in these errors, because it may hold a secret.
Address rclone_address(std::string path) {
  const std::size_t colon = path.find(':');
  if (colon == 0 || path.find_first_of(",=") < colon) {
    fail(ErrorCode::invalid_argument,
         "rclone:NAME:PATH takes no options after the remote's name, because they could hold a secret; put "
         "them into rclone's configuration");
  }
  if (colon == std::string::npos || path.find('/') < colon)
    fail(ErrorCode::invalid_argument,
         "the remote's name must be followed by a colon, as in rclone:NAME:PATH");
  drop_last_slashes(path);
  return {Address::Kind::rclone, "rclone:" + path, path};
}

}  // namespace

Address parse_address(const Path& given) {
  if (!is_url(given)) {
    const std::string path = normalized(given);
    return {Address::Kind::directory, path, path};
  }
  const std::string& text = given.native();
  const std::string scheme = lowercase(text.substr(0, text.find(':')));
  std::string path = text.substr(scheme.size() + 1);
  if (scheme == "rclone") return rclone_address(path);

  using Kind = Address::Kind;
  const std::map<std::string, std::pair<Kind, std::string_view>> schemes{{"s3", {Kind::s3, "s3"}},
                                                                         {"s3a", {Kind::s3, "s3"}},
                                                                         {"gs", {Kind::gcs, "gs"}},
                                                                         {"gcs", {Kind::gcs, "gs"}},
                                                                         {"az", {Kind::azure, "az"}}};
  const auto found = schemes.find(scheme);
  if (found == schemes.end())
    fail(ErrorCode::invalid_argument, "{}:// is not known; {}", scheme, address_forms);
  path.erase(0, path.find_first_not_of('/'));
  drop_last_slashes(path);
  const std::string bucket = path.substr(0, path.find('/'));
  if (bucket.empty()) fail(ErrorCode::invalid_argument, "{} names no bucket; {}", text, address_forms);
  if (bucket.find_first_of(":@?") != std::string::npos) {
    fail(ErrorCode::invalid_argument,
         "a mirror's URL takes no keys, host or port; they come from the environment, as for the cloud's own "
         "tools");
  }
  if (std::ranges::count(Path(path), "..") > 0)
    fail(ErrorCode::invalid_argument, "{} has \"..\" in it, which a bucket does not resolve", text);
  return {found->second.first, fmt::format("{}://{}", found->second.second, path), path};
}

}  // namespace ckpt::internal
