#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "formats/native/chunk_codec.hpp"
#include "fs/file_system.hpp"
#include "pipeline/host_buffer.hpp"
#include "pipeline/late_copy.hpp"
#include "pipeline/reuse.hpp"
#include "pipeline/slice_stream.hpp"
#include "pipeline/snapshot.hpp"
#include "pipeline/transfer.hpp"
#include "pipeline/written.hpp"

namespace ckpt::internal {

// Encodes and writes snapshots, one at a time. It keeps its buffers between saves, so that a save under
// memory pressure has little to allocate.
class SnapshotWriter {
 public:
  explicit SnapshotWriter(std::size_t workers) : workers_(workers) {}

  void stage(Snapshot& snapshot) { snapshot.stage(staging, transfer_, workers_); }
  std::unique_ptr<LateCopy> stage_late(Snapshot& snapshot) {
    return std::make_unique<LateCopy>(snapshot, staging, transfer_, workers_);
  }

  // Stages the last chunks that fit (see Staging::last_that_fit), and returns their size. It stages none if
  // they are too few to be worth it.
  std::uint64_t stage_part(Snapshot& snapshot, std::uint64_t max_bytes, std::uint64_t spare_bytes);

  // Writes a data file durably. Chunks that are not staged are streamed from the live tensors. If `trainer`
  // is given, the training thread copies them, and is released after the last one. With `low_memory`, the
  // write uses few threads and almost no page cache. Tensors that are unchanged since `earlier` go into more
  // files next to `file`, which are hard links where possible.
  Written write(Snapshot& snapshot, FileSystem& fs, const Path& file, bool low_memory,
                EarlierSave* earlier = nullptr, Handover* trainer = nullptr);

  Staging staging;

 private:
  class Pass;
  struct Scratch {
    ChunkEncoder encoder;
    Bytes encoded = Bytes(chunk_bytes + ChunkEncoder::spare_bytes);
  };

  std::size_t workers_;
  Transfer transfer_;
  SliceStream stream_;
  HostBuffer ring_;
  std::vector<std::unique_ptr<Scratch>> scratch_;
};

}  // namespace ckpt::internal
