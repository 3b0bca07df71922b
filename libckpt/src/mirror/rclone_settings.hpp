#pragma once

#include <string>

#include "base/processes.hpp"
#include "mirror/address.hpp"

namespace ckpt::internal {

// Returns the address as rclone names it, such as ":s3:lab/gpt".
std::string rclone_path(const Address& address);

// Returns rclone's environment. It translates the variables that each cloud's own tools read, so no secret is
// ever on a command line. An RCLONE_ variable that the user has set wins, unless it would make rclone skip
// files or change its output.
Variables rclone_environment(const Address& address, Variables environment);

}  // namespace ckpt::internal
