#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/catalog.hpp"

namespace ckpt::internal {

struct Rebuilt {
  StoreState state;
  std::vector<std::string> not_recovered{};  // Each is a sentence for the user.
};

// Works out a state.json from the folders in `catalog` and from the event log. It keeps all that `old` knows,
// and writes nothing. Where it can't prove that a checkpoint may go, it pins it.
Rebuilt rebuild_state(const Catalog& catalog, const std::optional<StoreState>& old);

}  // namespace ckpt::internal
