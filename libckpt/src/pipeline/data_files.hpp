#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/native/index.hpp"
#include "formats/native/manifest.hpp"
#include "fs/file_system.hpp"

namespace ckpt::internal {

// Returns a message if a file that the manifest lists is missing or has the wrong size, or else an empty
// string.
std::string size_problem(const FileEntry& file, const std::optional<FileStatus>& status);

// Opens a checkpoint's data files. A thousand ranks write more files than a process may have open, and each
// rank needs only a few. So if there are more than a few dozen, each is opened when it is read, and the
// oldest is closed. Several threads may use this class at once.
class DataFiles {
 public:
  DataFiles(FileSystem& fs, Path folder, std::vector<FileEntry> entries);

  // Throws ErrorCode::damaged if the file is missing, or if its size or its header is wrong.
  std::shared_ptr<ReadableFile> open(std::size_t number);
  void check_all();  // Throws in the same cases, for any of the files.

  // Files in a mirror are downloaded as they are read. That is fast only if the chunks, each with the number
  // of its file, are named beforehand.
  bool has_remote() const { return has_remote_; }
  void expect(const std::vector<std::pair<std::size_t, const Chunk*>>& chunks);

  const std::vector<FileEntry>& entries() const { return entries_; }

 private:
  bool is_remote(std::size_t number) const { return remote_[number]; }

  FileSystem& fs_;
  Path folder_;
  std::vector<FileEntry> entries_;
  std::vector<bool> remote_;
  bool has_remote_ = false;
  std::mutex mutex_;
  std::vector<std::shared_ptr<ReadableFile>> files_;
  std::deque<std::size_t> opened_;  // The numbers of the open files, oldest first.
};

}  // namespace ckpt::internal
