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

  // With a mirror, the first is called before a checkpoint is opened. The second is called once for one that
  // is damaged, and returns whether to try it again.
  std::function<void(const std::string& id)> fetch{};
  std::function<bool(const std::string& id, const std::string& problem)> mend{};
};

// Calls `use` with the newest good checkpoint, and with the next older one whenever it throws
// ErrorCode::damaged. Warns of each checkpoint that it skips. Returns the id, or nothing for a store without
// checkpoints, and throws if there are checkpoints but none is usable. Any other error ends the search: it
// may be temporary, and going back further would lose work.
std::optional<std::string> use_newest_good(Catalog& catalog, const SearchOptions& search,
                                           const std::function<void(OpenCheckpoint&)>& use);

}  // namespace ckpt::internal
