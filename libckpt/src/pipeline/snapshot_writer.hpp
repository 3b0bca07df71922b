#pragma once

#include <vector>

#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"
#include "pipeline/snapshot.hpp"

namespace ckpt::internal {

// Encodes and writes snapshots, one at a time. Its buffers are kept, so that a save under memory pressure
// has little to allocate.
class SnapshotWriter {
 public:
  explicit SnapshotWriter(std::size_t workers) : workers_(workers) {}

  void stage(Snapshot& snapshot) { snapshot.stage(staging, transfer_, workers_); }

  // Writes the data file and the index durably, and enters them in the manifest. A snapshot that is not
  // staged is streamed from the live tensors. `frugal` uses few threads and next to no page cache.
  void write(Snapshot& snapshot, FileSystem& fs, const Path& folder, Manifest& manifest, bool frugal);

  Staging staging;

 private:
  struct Scratch {
    ChunkEncoder encoder;
    Bytes encoded = Bytes(chunk_bytes);
  };

  std::size_t workers_;
  Transfer transfer_;
  std::vector<std::unique_ptr<Scratch>> scratch_;
};

}  // namespace ckpt::internal
