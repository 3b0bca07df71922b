#pragma once

#include "base/context.hpp"

namespace ckpt::internal {

// Finds the run that a user's path belongs to. The path may also name a checkpoint's folder or a file in it,
// and then `only` is set in the result. Throws ErrorCode::not_found.
Context locate(Context context);

// Returns whether libckpt wrote this folder, as a run or as one checkpoint.
bool is_ours(FileSystem& fs, const Path& folder);

}  // namespace ckpt::internal
