#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "retention/settings.hpp"

// Parses and edits the text of ckpt.toml.
namespace ckpt::internal {

// Throws ErrorCode::invalid_argument for text that is not a valid policy, and names the line.
Retention parse_policy(std::string_view text);

// Returns `text` edited to express `policy`. Only the lines of settings that differ are changed, so comments
// and line endings stay.
std::string rewrite_policy(std::string_view text, const Retention& policy);

// Turns each line that sets one of `names` into a comment. The text need not be a valid policy.
std::string with_settings_commented_out(std::string_view text, const std::vector<std::string>& names);

// Returns the comment that a new file starts with.
std::string policy_preamble();

}  // namespace ckpt::internal
