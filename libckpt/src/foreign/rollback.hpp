#pragma once

#include <string_view>

#include "foreign/items.hpp"

namespace ckpt::internal {

RollbackReport rollback_foreign(const ForeignRun& run, std::string_view ref, bool dry_run);
RollbackReport undo_foreign_rollback(const ForeignRun& run, bool dry_run);

}  // namespace ckpt::internal
