#pragma once

#include <string>
#include <string_view>

#include "retention/settings.hpp"

// The text of ckpt.toml.
namespace ckpt::internal {

// Throws ErrorCode::invalid_argument, naming the line.
Retention parse_policy(std::string_view text);

// Changes only the lines whose settings differ from `policy`, so comments and line ends stay.
std::string rewrite_policy(std::string_view text, const Retention& policy);

// What a new file starts with.
std::string policy_preamble();

}  // namespace ckpt::internal
