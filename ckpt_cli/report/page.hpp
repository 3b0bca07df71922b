#pragma once

#include "run_charts.hpp"

namespace ckpt::cli {

// One file with no script, which loads nothing.
std::string report_page(const RunRecord& run);

}  // namespace ckpt::cli
