#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "ckpt/convert.hpp"
#include "formats/foreign/byte_source.hpp"

namespace ckpt::internal {

// Returns a Tick that adds up the bytes it is given, and passes the sum and `total` to `report`.
inline Tick ticks_toward(std::uint64_t total, const ProgressReport& report) {
  return [total, report, done = std::make_shared<std::uint64_t>(0)](std::uint64_t bytes) {
    if (report) report(std::min(*done += bytes, total), total);
  };
}

}  // namespace ckpt::internal
