#pragma once

#include <memory>
#include <vector>

#include "formats/native/index.hpp"
#include "pipeline/data_files.hpp"

namespace ckpt::internal {

// A checkpoint's index and data files, checked in all but the chunks' content.
struct CheckpointFiles {
  Index index;
  std::unique_ptr<DataFiles> data;  // in the order of index.files
};

CheckpointFiles open_files(FileSystem& fs, const Path& folder, const Manifest& manifest);

// So every stored byte is under one checksum, and no chunk reaches outside its file.
void check_chunks_fill_files(const std::vector<TensorRecord>& tensors, const std::vector<FileEntry>& files,
                             const std::vector<TensorRecord>& stale = {});

}  // namespace ckpt::internal
