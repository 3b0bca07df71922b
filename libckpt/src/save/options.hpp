#pragma once

#include "ckpt/manager.hpp"

namespace ckpt::internal {

// Both throw ErrorCode::invalid_argument, and name the option that is out of range.
Options validated(Options options);
void validate(const TuneOptions& options);

}  // namespace ckpt::internal
