#pragma once

namespace ckpt::internal {

// Says which part of a state this process writes.
struct Partition {
  int rank = 0;
  int world_size = 1;
  // The caller has already divided the work, so every view is written, and shards may leave gaps.
  bool prepartitioned = false;
};

}  // namespace ckpt::internal
