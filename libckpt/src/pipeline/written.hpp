#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "formats/native/index.hpp"
#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"

namespace ckpt::internal {

// Says when a shared file was last read back from the disk.
struct FileCheck {
  double seconds = 0;  // by steady_seconds()
  Timestamp modified{};
  int links_since = 0;
};

// Describes the data files that a save has written or linked, and the tensors in them.
struct Written {
  std::vector<FileEntry> files{};
  std::vector<TensorRecord> tensors{};
  bool has_nan = false;

  // Tensors that a linked file holds but this checkpoint does not use. No tree refers to them. They are
  // listed because every stored byte needs a checksum.
  std::vector<TensorRecord> stale{};

  std::map<std::size_t, FileCheck> checks{};  // By the number of a linked file.
};

// Writes the index durably, and enters it and the data files in the manifest.
void write_index(const Written& written, std::string_view trees, FileSystem& fs, const Path& folder,
                 Manifest& manifest);

}  // namespace ckpt::internal
