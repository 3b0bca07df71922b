#pragma once

#include <string>

#include "ckpt/store.hpp"
#include "health/windows.hpp"

namespace ckpt::internal {

// Does the work of `ckpt rollback --before-spike --skip-data`.
RollbackReport rewind_before_spike(const Store& store, bool dry_run);

// Returns the windows that the run had when it saved this checkpoint, or has now if that is its latest.
Windows skipped_data(const Store& store, const std::string& id);

}  // namespace ckpt::internal
