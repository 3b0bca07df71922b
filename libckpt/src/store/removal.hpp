#pragma once

#include <string>

#include "base/context.hpp"

// Deletes checkpoints. The caller holds the store lock. Deleting needs no free space, and removes only the
// files that libckpt writes.
namespace ckpt::internal {

// The manifest is removed first and the origin last, so that a crash leaves a leftover that is provably ours.
// Returns false, and does nothing, if a reader has the checkpoint open.
bool remove_checkpoint(const Context& context, const std::string& name);

// Removes a folder that has no manifest, again with the origin last.
void remove_leftover(const Context& context, const std::string& name);

}  // namespace ckpt::internal
