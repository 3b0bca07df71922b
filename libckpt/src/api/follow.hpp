#pragma once

#include "ckpt/store.hpp"
#include "store/follow.hpp"

namespace ckpt::internal {

// Store::follow() is a loop around this. Python has that loop itself, so that it can yield and react to
// Ctrl-C.
Follower follower_of(const Store& store, const FollowOptions& options);

}  // namespace ckpt::internal
