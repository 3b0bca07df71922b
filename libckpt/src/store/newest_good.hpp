#pragma once

#include <functional>
#include <optional>
#include <string>

#include "store/open_checkpoint.hpp"

namespace ckpt::internal {

struct SearchOptions {
  std::size_t workers = 1;
  bool accept_unhealthy = false;
  bool is_writer = false;  // Only a store's writer records damage in state.json.
  Log log{};
};

// Calls `use` with the newest good checkpoint, and with the next older one whenever it throws
// ErrorCode::damaged. Warns of each checkpoint that it skips. Returns the id, or nothing for a store without
// checkpoints, and throws if there are checkpoints but none is usable. Any other error ends the search: it
// may be temporary, and going back further would lose work.
std::optional<std::string> use_newest_good(Catalog& catalog, const SearchOptions& search,
                                           const std::function<void(OpenCheckpoint&)>& use);

}  // namespace ckpt::internal
