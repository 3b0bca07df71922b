#pragma once

#include <string_view>

#include "store/catalog.hpp"

namespace ckpt::internal {

RollbackReport rollback(const Context& context, std::string_view ref, bool dry_run);
RollbackReport undo_rollback(const Context& context, bool dry_run);

}  // namespace ckpt::internal
