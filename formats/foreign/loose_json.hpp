#pragma once

#include <string_view>

#include "ckpt/value.hpp"

namespace ckpt::internal {

// Parses JSON as Python writes it, which includes NaN and Infinity. Throws ErrorCode::damaged if the text is
// malformed or repeats a key, and ErrorCode::unsupported if it is too large or too deeply nested.
Value parse_loose_json(std::string_view text);

}  // namespace ckpt::internal
