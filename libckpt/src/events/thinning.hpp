#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ckpt::internal {

inline constexpr std::uint64_t most_event_bytes = std::uint64_t{8} << 20;

// At most half of that. The newest lines stay whole, and routine ones before them are spread evenly over the
// steps, so that the whole run can still be drawn.
std::string thinned(std::string_view events);

}  // namespace ckpt::internal
