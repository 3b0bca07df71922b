#pragma once

#include "base/context.hpp"

namespace ckpt::internal {

// Finds the run that a user's path belongs to. The path may also name a checkpoint's folder or a file in it,
// and then `only` is set in the result. Throws ErrorCode::not_found.
Context locate(Context context);

}  // namespace ckpt::internal
