#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"

namespace ckpt::internal {

// "2026-01-31T23:59:59.000000Z", and only that.
std::string format_timestamp(Timestamp timestamp);
std::optional<Timestamp> parse_timestamp(std::string_view text);

}  // namespace ckpt::internal
