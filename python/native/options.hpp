#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "bridge.hpp"
#include "ckpt/manager.hpp"

// Converts the arguments that a Manager and a single save both take.
namespace ckpt::python {

// Python passes a Progress as its fields, in their order.
using Counts = std::array<std::int64_t, 7>;
inline Progress to_progress(const Counts& it) { return {it[0], it[1], it[2], it[3], it[4], it[5], it[6]}; }

using LossAndMetrics = std::pair<std::optional<double>, Metrics>;

// The logger of the returned options writes into `log_buffer`.
Options to_options(const nb::dict& settings, LogBuffer& log_buffer);

}  // namespace ckpt::python
