#pragma once

#include <memory>
#include <vector>

#include "formats/native/index.hpp"
#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"
#include "pipeline/data_files.hpp"

namespace ckpt::internal {

// A checkpoint's index and data files. open_files() checks them, but does not read the chunks' content.
struct CheckpointFiles {
  Index index;
  std::unique_ptr<DataFiles> data;  // In the order of `index.files`.
};

CheckpointFiles open_files(FileSystem& fs, const Path& folder, const Manifest& manifest);

// Checks the files other than data files, which it does not open, and returns the index.
Index read_index(FileSystem& fs, const Path& folder, const Manifest& manifest);
std::vector<FileEntry> data_entries(const Manifest& manifest);

// Throws ErrorCode::damaged unless the chunks cover each file after its header with no gap or overlap. That
// puts every stored byte under exactly one checksum, and keeps every chunk inside its file. For `stale`, see
// Written::stale.
void check_chunks_fill_files(const std::vector<TensorRecord>& tensors, const std::vector<FileEntry>& files,
                             const std::vector<TensorRecord>& stale = {});

}  // namespace ckpt::internal
