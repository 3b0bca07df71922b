#pragma once

#include <string>

#include "base/context.hpp"

// Deleting, under the store lock. It needs no free space, and takes only files that we write.
namespace ckpt::internal {

// The manifest goes first and the origin last, so that a crash leaves a leftover that is provably ours.
// False, with nothing done, if someone has the checkpoint open.
bool remove_checkpoint(const Context& context, const std::string& name);

// The same for a folder that has no manifest.
void remove_leftover(const Context& context, const std::string& name);

}  // namespace ckpt::internal
