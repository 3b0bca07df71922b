#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ckpt::internal {

inline constexpr std::uint64_t max_event_bytes = std::uint64_t{8} << 20;

// Shortens the text of the event log to at most half of `max_event_bytes`. The newest lines all stay. Older
// lines of frequent events are sampled evenly over the steps, so that the whole run can still be plotted.
std::string thinned(std::string_view events);

}  // namespace ckpt::internal
