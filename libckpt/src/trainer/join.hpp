#pragma once

#include "ranks/team.hpp"
#include "save/saver.hpp"
#include "state/tracked.hpp"
#include "store/batch_sizes.hpp"

namespace ckpt::internal {

// Connects the team, checks that every rank sees the directory that rank 0 has opened, and gives every rank
// the leader's `major_every`. Returns what the leader has read from batch_size.json.
BatchSizes join_ranks(const Context& context, const Options& options, const Tracked& tracked, Team& team,
                      Saver& saver);

}  // namespace ckpt::internal
