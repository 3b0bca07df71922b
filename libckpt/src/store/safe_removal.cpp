#include "store/safe_removal.hpp"

#include "base/names.hpp"
#include "store/locks.hpp"

namespace ckpt::internal {

RemovalLocks::RemovalLocks(const Context& context, Locking locking) {
  if (locking == Locking::none) return;
  const bool may_create = locking != Locking::probe_store_and_writer;
  if (may_create || context.fs->status(context.directory / store_lock_name)) store_ = lock_store(context);
  if (locking != Locking::store) writer_ = lock_writer(context, may_create);
}

}  // namespace ckpt::internal
