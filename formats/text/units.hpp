#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

// These functions parse and format numbers as people write them. The parsers throw
// ErrorCode::invalid_argument.
namespace ckpt::internal {

std::int64_t parse_count(std::string_view text);  // 100, 000100, 10_000
double parse_number(std::string_view text);       // 0.5, 1e-3, nan

// KB, MB and so on count in thousands. KiB and a bare K count in 1024s, as with du.
std::uint64_t parse_size(std::string_view text);

// Accepts forms such as "90m", "7d", "1h30m" and "1.5 hours", in either case. It refuses "1M", which may mean
// a month.
std::chrono::seconds parse_duration(std::string_view text);

std::string format_size(std::uint64_t bytes);        // rounded: "1.5 GiB"
std::string format_exact_size(std::uint64_t bytes);  // reads back as the same number
std::string format_duration(std::chrono::seconds duration);

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);

}  // namespace ckpt::internal
