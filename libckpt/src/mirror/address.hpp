#pragma once

#include <cstdint>
#include <string>

#include "fs/file_system.hpp"

namespace ckpt::internal {

// Says where a mirror is. It never holds a secret, so it may be stored and logged.
struct Address {
  enum class Kind : std::uint8_t { directory, s3, gcs, azure, rclone };

  Kind kind = Kind::directory;
  std::string text;  // As it is shown and stored, such as "s3://lab/gpt", or an absolute path.
  std::string path;  // What follows the scheme, such as "lab/gpt" or "NAME:PATH".
};

// Throws ErrorCode::invalid_argument for a URL that is not a mirror's.
Address parse_address(const Path& given);

}  // namespace ckpt::internal
