#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/index.hpp"
#include "mirror/mirror.hpp"

// Checks and compares whole data files by the checksums in their checkpoint's index, with no decoding.
namespace ckpt::internal {

struct DataFile {
  FileEntry entry;
  std::vector<Chunk> chunks{};  // In the order of their offsets. They fill the file after its header.

  bool has_same_bytes(const DataFile& other) const;
};

// Returns the data files as the checkpoint's index describes them. Throws ErrorCode::damaged if the index or
// another small file is damaged.
std::vector<DataFile> read_data_files(FileSystem& fs, const Path& folder, const Manifest& manifest);

// Both throw ErrorCode::damaged if a checksum does not match. check_in_mirror() reads every byte of the
// checkpoint back from the mirror, one chunk at a time.
void check_file(FileSystem& fs, const Path& folder, const DataFile& file, const Tick& tick);
void check_in_mirror(const Mirror& mirror, const Item& item);

// Finds files with the same bytes among the sound checkpoints of a catalog.
class SameFiles {
 public:
  explicit SameFiles(const Catalog& catalog) : catalog_(catalog) {}

  struct Match {
    const Item* item;
    std::string name;
  };
  std::optional<Match> find(const DataFile& file);

  // Returns false if find() is sure to find nothing. This goes by sizes, and so reads no index.
  bool may_have(const FileEntry& file) const { return !holders_of(file).empty(); }

 private:
  std::vector<const Item*> holders_of(const FileEntry& file) const;

  const Catalog& catalog_;
  std::map<std::string, std::vector<DataFile>> read_;  // By folder.
};

// Only minor checkpoints share blocks, so that one bad sector can't damage every checkpoint.
bool may_link(const Manifest& first, const Manifest& second);

}  // namespace ckpt::internal
