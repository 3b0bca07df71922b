#pragma once

#include "ranks/team.hpp"
#include "save/saver.hpp"
#include "state/tracked.hpp"
#include "store/batch_sizes.hpp"

namespace ckpt::internal {

struct Joined {
  BatchSizes batch_sizes;       // What the leader has read from batch_size.json.
  std::uint64_t ranks_on_host;  // This one included.
};

// Connects the team, checks that every rank sees the directory that rank 0 has opened, and gives every rank
// the leader's `major_every`. With a mirror, the directories may differ.
Joined join_ranks(const Context& context, const Options& options, const Tracked& tracked, Team& team,
                  Saver& saver);

}  // namespace ckpt::internal
