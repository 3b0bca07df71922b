#pragma once

#include <string_view>

#include "store/spikes.hpp"

namespace ckpt::internal {

RollbackReport rollback(const Context& context, std::string_view ref, bool dry_run);
// Like rollback(), and the run then leaves out the target's window. The report's reason says what that is.
RollbackReport rollback(const Context& context, const RollbackTarget& wanted, bool dry_run);
RollbackReport undo_rollback(const Context& context, bool dry_run);

}  // namespace ckpt::internal
