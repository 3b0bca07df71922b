#pragma once

#include <map>
#include <memory>

#include "fs/files.hpp"

namespace ckpt::internal {

// Opens any number of files with a bounded number of descriptors, because a checkpoint of many ranks may have
// more files than a process may have open. Only one thread at a time may use a pool and its sources.
class FilePool {
 public:
  explicit FilePool(FileSystem& fs) : fs_(&fs) {}

  // The source outlives the pool. Its reads throw if the file has to be opened again and is no longer the
  // same size.
  Source open(const Path& path) const;

 private:
  class PooledSource;

  FileSystem* fs_;
  std::shared_ptr<std::map<Path, Source>> open_ = std::make_shared<std::map<Path, Source>>();
};

}  // namespace ckpt::internal
