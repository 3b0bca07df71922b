#pragma once

#include "ckpt/manager.hpp"

namespace ckpt::internal {

// Throws ErrorCode::invalid_argument, naming the option.
Options validated(Options options);
void validate(const TuneOptions& options);

}  // namespace ckpt::internal
