#pragma once

#include <vector>

#include "pipeline/late_copy.hpp"
#include "pipeline/reuse.hpp"

namespace ckpt::internal {

// Encodes and writes snapshots, one at a time. Its buffers are kept, so that a save under memory pressure
// has little to allocate.
class SnapshotWriter {
 public:
  explicit SnapshotWriter(std::size_t workers) : workers_(workers) {}

  void stage(Snapshot& snapshot) { snapshot.stage(staging, transfer_, workers_); }
  std::unique_ptr<LateCopy> stage_late(Snapshot& snapshot) {
    return std::make_unique<LateCopy>(snapshot, staging, transfer_, workers_);
  }

  // Writes a data file durably. A snapshot that is not staged is streamed from the live tensors. `low_memory`
  // uses few threads and next to no page cache. What is unchanged since `earlier` goes into further files
  // beside `file`, which are links where they can be.
  Written write(Snapshot& snapshot, FileSystem& fs, const Path& file, bool low_memory,
                EarlierSave* earlier = nullptr);

  Staging staging;

 private:
  class Pass;
  struct Scratch {
    ChunkEncoder encoder;
    Bytes encoded = Bytes(chunk_bytes + ChunkEncoder::spare_bytes);
  };

  std::size_t workers_;
  Transfer transfer_;
  HostBuffer ring_;
  std::vector<std::unique_ptr<Scratch>> scratch_;
};

}  // namespace ckpt::internal
