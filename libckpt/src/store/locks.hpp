#pragma once

#include "base/context.hpp"

namespace ckpt::internal {

// Takes the store lock, which is held briefly for a commit, a deletion, or a change to state.json or
// ckpt.toml. It waits for the lock, and throws ErrorCode::busy only if the holder hangs.
Lock lock_store(const Context& context);

// Takes the writer lock, which a trainer holds for as long as it runs. Throws ErrorCode::busy, and names the
// holder. Call it under the store lock, so that another process's brief probe is never taken for a trainer.
Lock lock_writer(const Context& context, bool create = true);

// Returns true only if the last trainer ran on this host, its process has ended, and its lock is free. Call
// this under the store lock too.
bool is_writer_gone(const Context& context);

}  // namespace ckpt::internal
