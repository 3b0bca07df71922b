#pragma once

#include <string_view>

#include "ckpt/value.hpp"

namespace ckpt::internal {

// JSON as Python writes it, with NaN and Infinity, as a tree. A key that comes twice is an error.
// Throws ErrorCode::damaged.
Value parse_loose_json(std::string_view text);

}  // namespace ckpt::internal
