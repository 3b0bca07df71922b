#pragma once

#include "base/log.hpp"
#include "fs/paths.hpp"

// Finds the run that a user's path means. Earlier versions took "~/x" and "s3://bucket/x" for relative paths,
// and saved runs into folders named "~" and "s3:". Such a run is still found there, with a warning.
namespace ckpt::internal {

// Returns the normalized directory that a run is to be saved in.
Path directory_to_write(const Path& given, const Log& log);

// Returns the expanded path of something that should exist, and may be a file or another tool's folder. An
// ordinary path is returned as it is.
Path path_to_read(const Path& given, const Log& log);

// Does the same for a path that may also be the URL of a mirror, which is returned as it is.
Path path_or_url_to_read(const Path& given, const Log& log);

}  // namespace ckpt::internal
