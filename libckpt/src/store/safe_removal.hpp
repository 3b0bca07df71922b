#pragma once

#include <cstdint>

#include "base/context.hpp"

namespace ckpt::internal {

enum class Locking : std::uint8_t {
  none,   // Nothing will be changed.
  store,  // This keeps out commits, pruners and rollbacks.
  // This also needs the writer lock, and throws ErrorCode::busy under a running trainer.
  store_and_writer,
  // This refuses in the same cases, for a dry run, and creates no lock file.
  probe_store_and_writer,
};

// Returns the locking for a change that must not be made while a trainer runs.
inline Locking locking_against_trainer(bool dry_run) {
  return dry_run ? Locking::probe_store_and_writer : Locking::store_and_writer;
}

// Takes the locks in the order that every process takes them, and holds them while it lives.
class RemovalLocks {
 public:
  RemovalLocks(const Context& context, Locking locking);

 private:
  Lock store_;
  Lock writer_;
};

// The one sequence by which a prune or a rollback takes checkpoints away, in our runs and in other tools'.
//
// 1. `hold` reads and checks what will stay. That is slow, so it runs without a lock. What it returns, such
//    as an open checkpoint, lives until the end.
// 2. The locks are taken.
// 3. `check_again` gets that result, looks at the directory again, and returns a plan. Whatever was seen
//    before the lock may have changed.
// 4. `remove` carries out the plan.
template <typename Hold, typename CheckAgain, typename Remove>
auto remove_safely(const Context& context, Locking locking, Hold hold, CheckAgain check_again,
                   Remove remove) {
  auto held = hold();
  const RemovalLocks locks(context, locking);
  return remove(check_again(held));
}

}  // namespace ckpt::internal
