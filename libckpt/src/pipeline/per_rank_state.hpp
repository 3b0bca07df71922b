#pragma once

#include <string>
#include <vector>

#include "pipeline/snapshot.hpp"

// Finds where a rank's state differs from rank 0's when saving, and puts those values back when resuming.
namespace ckpt::internal {

// A global tensor is one that all ranks know: it is either replicated or sharded.
inline bool is_global(const TensorView& tensor) { return tensor.shard || !tensor.per_rank; }

// Returns, for each tracked part, a hash of the first bytes of its replicated tensors. It reads the live
// tensors, so the snapshot must not be staged yet.
Map sample_replicas(const Snapshot& snapshot);

// Returns, for each tracked part, the hashes by which ranks compare it: one of the layout of its global
// tensors, one of its values other than tensors, and its entry in `samples`.
Map digests_of(const Snapshot& snapshot, const Map& samples);

// What a rank other than rank 0 stores in addition to the global state.
struct PerRankState {
  Map values;                          // Keyed by path.
  std::vector<std::string> differing;  // Parts that are stored only once although they differ between ranks.
};

// Selects what this rank must store itself. A part with no global tensor is stored whole if it has any tensor
// or differs from the leader's. Of any other part, only the tensors that are marked per rank are stored.
// Throws ErrorCode::mismatch if the global tensors' paths, dtypes or shapes differ from the leader's.
PerRankState per_rank_state(const Snapshot& snapshot, const Map& samples, const Map& leaders_digests);

// Returns the saved state as `rank` had it. A rank that the saved run did not have gets rank 0's state.
Map state_of_rank(const Map& saved, int rank);

}  // namespace ckpt::internal
