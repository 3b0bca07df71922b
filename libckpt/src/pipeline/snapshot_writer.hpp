#pragma once

#include <vector>

#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"
#include "pipeline/snapshot.hpp"

namespace ckpt::internal {

// Data files, and what is in them.
struct Written {
  std::vector<FileEntry> files{};
  std::vector<TensorRecord> tensors{};
  bool has_nan = false;
};

// Writes the index durably, and enters it and the data files in the manifest.
void write_index(const Written& written, std::string_view trees, FileSystem& fs, const Path& folder,
                 Manifest& manifest);

// Encodes and writes snapshots, one at a time. Its buffers are kept, so that a save under memory pressure
// has little to allocate.
class SnapshotWriter {
 public:
  explicit SnapshotWriter(std::size_t workers) : workers_(workers) {}

  void stage(Snapshot& snapshot) { snapshot.stage(staging, transfer_, workers_); }

  // Writes a data file durably. A snapshot that is not staged is streamed from the live tensors. `frugal`
  // uses few threads and next to no page cache.
  Written write(Snapshot& snapshot, FileSystem& fs, const Path& file, bool frugal);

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
