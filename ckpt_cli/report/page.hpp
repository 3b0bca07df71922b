#pragma once

#include <string>

#include "run_charts.hpp"

namespace ckpt::cli {

// Returns the report as one HTML page, which has no script and loads nothing else.
std::string report_page(const RunRecord& run);

}  // namespace ckpt::cli
