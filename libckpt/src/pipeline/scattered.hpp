#pragma once

#include "ckpt/value.hpp"

// State that is scattered over the ranks in a way that one Shard per tensor can't describe. Adapters mark it
// with these tags. A save joins it, so no checkpoint holds them.
namespace ckpt::internal {

// Marks a tracked part of which each rank has only some entries, as with an optimizer whose parameters are
// dealt out to the ranks. The checkpoint holds the union of the ranks' maps.
inline constexpr const char* partial_tag = "ckpt.partial";

// Stands for a tensor of which this rank holds any number of boxes. It is a tuple of a name that is unique
// to that tensor within the part, and a list of views with a Shard. In a Snapshot, only the name is left.
inline constexpr const char* boxes_tag = "ckpt.boxes";

// Returns whether the tree holds anything that only all ranks together can save.
bool is_scattered(const Value& tree);

// Returns the union of two trees. Maps are joined key by key, and of other values `first` wins.
Value union_of(const Value& first, const Value& second);

}  // namespace ckpt::internal
