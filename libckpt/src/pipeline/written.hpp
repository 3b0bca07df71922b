#pragma once

#include <vector>

#include "formats/native/index.hpp"
#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"

namespace ckpt::internal {

// Data files, and what is in them.
struct Written {
  std::vector<FileEntry> files{};
  std::vector<TensorRecord> tensors{};
  bool has_nan = false;

  // What a linked file holds besides. No tree names these, but every stored byte needs its checksum.
  std::vector<TensorRecord> stale{};
};

// Writes the index durably, and enters it and the data files in the manifest.
void write_index(const Written& written, std::string_view trees, FileSystem& fs, const Path& folder,
                 Manifest& manifest);

}  // namespace ckpt::internal
