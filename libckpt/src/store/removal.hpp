#pragma once

#include <string>

#include "store/catalog.hpp"

// Deleting, under the store lock. It needs no free space, and takes only files that we write.
namespace ckpt::internal {

// The manifest goes first and the origin last, so that a crash leaves a leftover that is provably ours.
// False, with nothing done, if someone has the checkpoint open.
bool remove_checkpoint(const Context& context, const std::string& name);

// The same for a folder that has no manifest.
void remove_leftover(const Context& context, const std::string& name);

// A folder of ours that was never committed, or whose deletion was cut short.
inline bool is_leftover(const Item& item) { return item.status == Status::incomplete && item.is_removable(); }

}  // namespace ckpt::internal
