#pragma once

#include "pipeline/snapshot.hpp"

// What a rank's state has that rank 0's has not, on the way into a checkpoint and back.
namespace ckpt::internal {

// Replicated, or a shard.
inline bool is_global(const TensorView& tensor) { return tensor.shard || !tensor.per_rank; }

// By tracked part, a hash of the first bytes of its replicated tensors. Reads the live ones.
Map sample_replicas(const Snapshot& snapshot);

// By tracked part, hashes that stand for it in a comparison.
Map digests_of(const Snapshot& snapshot, const Map& samples);

struct PerRankState {
  Map values;                          // by path
  std::vector<std::string> differing;  // parts that are stored once, and should not be
};

// A part with no shared tensor is kept whole if it differs at all. Of the others, only the tensors that are
// marked per rank. Throws ErrorCode::mismatch if the shared tensors are not the leader's.
PerRankState per_rank_state(const Snapshot& snapshot, const Map& samples, const Map& leaders_digests);

// A saved state as that rank had it. One that was not there gets rank 0's.
Map state_of_rank(const Map& saved, int rank);

}  // namespace ckpt::internal
