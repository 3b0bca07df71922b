#pragma once

#include <string>

#include "reference.hpp"

namespace ckpt::cli {

// Throws ErrorCode::invalid_argument unless `word` is a command, and suggests one that may have been meant.
void check_command_name(const std::string& word, const Reference& reference);

}  // namespace ckpt::cli
