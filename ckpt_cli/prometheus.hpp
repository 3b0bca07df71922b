#pragma once

#include <string>

#include "api/status.hpp"

namespace ckpt::cli {

// Returns the runs as gauges in Prometheus's text format. A value that is not known has no line.
std::string prometheus_text(const internal::Overview& overview);

}  // namespace ckpt::cli
