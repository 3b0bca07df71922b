#pragma once

#include "ranks/team.hpp"
#include "store/newest_good.hpp"

namespace ckpt::internal {

using UseCheckpoint = std::function<void(TensorReader&, const Metadata&)>;

// Runs use_newest_good for all ranks. The leader proposes a checkpoint and every rank uses it. If any rank
// finds damage, all go on to the next older one. Only the leader calls `catalog`.
std::optional<std::string> use_newest_together(Team& team, const std::function<Catalog&()>& catalog,
                                               const Context& context, const SearchOptions& search,
                                               const UseCheckpoint& use);

}  // namespace ckpt::internal
