#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"

namespace ckpt::internal {

// These two use exactly the form "2026-01-31T23:59:59.000000Z".
std::string format_timestamp(Timestamp timestamp);
std::optional<Timestamp> parse_timestamp(std::string_view text);

// Parses a time such as "2026-01-31 23:59:59". A T in place of the space, a fraction and a zone such as
// "+01:00", "+0100" or "+01" are optional. A time without a zone is taken as UTC.
std::optional<Timestamp> parse_loose_timestamp(std::string text);

}  // namespace ckpt::internal
