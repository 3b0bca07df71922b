#pragma once

#include "base/context.hpp"

namespace ckpt::internal {

// The short lock that commits, deletions and changes to state.json and ckpt.toml share. Waits for it, and
// throws ErrorCode::busy only if its holder hangs.
Lock lock_store(const Context& context);

// The lock that a trainer holds for as long as it runs. Throws ErrorCode::busy, naming the holder. Call it
// under the store lock, so that a brief probe is never taken for a trainer.
Lock lock_writer(const Context& context, bool create = true);

// True only if a lock proves that no trainer on this host has the store. Under the store lock, too.
bool is_writer_gone(const Context& context);

}  // namespace ckpt::internal
