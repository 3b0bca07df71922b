#pragma once

#include <memory>
#include <vector>

#include "formats/native/index.hpp"
#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"

namespace ckpt::internal {

// A checkpoint's index and open data files, checked in all but the chunks' content.
struct CheckpointFiles {
  Index index;
  std::vector<std::unique_ptr<ReadableFile>> data;  // in the order of index.files
};

CheckpointFiles open_files(FileSystem& fs, const Path& folder, const Manifest& manifest);

// Why a file that the manifest lists is not as listed; empty if it is.
std::string size_problem(const FileEntry& file, const std::optional<FileStatus>& status);

}  // namespace ckpt::internal
