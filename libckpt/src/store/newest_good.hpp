#pragma once

#include <functional>
#include <string>

#include "store/open_checkpoint.hpp"

namespace ckpt::internal {

struct Search {
  std::size_t workers = 1;
  bool accept_unhealthy = false;
  bool is_writer = false;  // only a store's writer puts damage on record
  Log log{};
};

// Hands `use` the newest good checkpoint, and the next older one whenever it throws ErrorCode::damaged.
// Warns of each that is passed over. Returns the id, or nothing for a store without checkpoints; throws if
// there are some and none will do. Any other error ends the search: it may pass, and work would be lost.
std::optional<std::string> use_newest_good(Catalog& catalog, const Search& search,
                                           const std::function<void(OpenCheckpoint&)>& use);

}  // namespace ckpt::internal
