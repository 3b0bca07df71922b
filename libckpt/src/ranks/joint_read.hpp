#pragma once

#include "ranks/team.hpp"
#include "store/newest_good.hpp"

namespace ckpt::internal {

// use_newest_good for all ranks: the leader proposes a checkpoint, each rank uses it, and damage that any of
// them finds sends all on to the next. Only the leader has a `catalog`. Without a team, it is alone.
using UseCheckpoint = std::function<void(TensorReader&, const Metadata&)>;
std::optional<std::string> use_newest_together(Team* team, const std::function<Catalog&()>& catalog,
                                               const Context& context, const Search& search,
                                               const UseCheckpoint& use);

}  // namespace ckpt::internal
