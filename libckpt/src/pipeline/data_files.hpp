#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"

namespace ckpt::internal {

// Why a file that the manifest lists is not as listed; empty if it is.
std::string size_problem(const FileEntry& file, const std::optional<FileStatus>& status);

// A checkpoint's data files. A thousand ranks write more of them than a process may have open, and a rank
// needs few of them, so beyond some dozens they are opened as they are read. Safe for many threads.
class DataFiles {
 public:
  DataFiles(FileSystem& fs, Path folder, std::vector<FileEntry> entries);

  // Throws ErrorCode::damaged if its size or its header is wrong.
  std::shared_ptr<ReadableFile> open(std::size_t number);

  const std::vector<FileEntry>& entries() const { return entries_; }

 private:
  FileSystem& fs_;
  Path folder_;
  std::vector<FileEntry> entries_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<ReadableFile>> files_;
  std::deque<std::size_t> opened_;  // oldest first
};

}  // namespace ckpt::internal
