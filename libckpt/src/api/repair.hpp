#pragma once

#include <filesystem>

#include "store/repair.hpp"

namespace ckpt::internal {

// Does the work of `ckpt repair`. Throws ErrorCode::unsupported for another tool's folder.
RepairReport repair_run(const std::filesystem::path& directory, bool dry_run);

}  // namespace ckpt::internal
