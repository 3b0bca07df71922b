#pragma once

#include "ranks/team.hpp"
#include "store/newest_good.hpp"

namespace ckpt::internal {

using UseCheckpoint = std::function<void(TensorReader&, const Metadata&)>;
using ReadElsewhere = std::function<void(const std::string& id, const UseCheckpoint& use)>;

// Runs use_newest_good for all ranks. The leader proposes a checkpoint and every rank uses it. If any rank
// finds damage, all go on to the next older one. Only the leader calls `catalog`. A follower that does not
// see the checkpoint's folder calls `read_elsewhere`, if it is given.
std::optional<std::string> use_newest_together(Team& team, const std::function<Catalog&()>& catalog,
                                               const Context& context, const SearchOptions& search,
                                               const UseCheckpoint& use,
                                               const ReadElsewhere& read_elsewhere = {});

}  // namespace ckpt::internal
