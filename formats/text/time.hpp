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

// "2026-01-31 23:59:59", with or without a T, a fraction and a zone; taken as UTC without one.
std::optional<Timestamp> parse_loose_timestamp(std::string text);

}  // namespace ckpt::internal
