#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ckpt/convert.hpp"

namespace ckpt::internal {

// What an import has done to a run, or in a dry run would do.
struct ImportReport {
  CheckpointInfo added{};
  std::vector<std::string> pinned{};  // These two are ids.
  std::vector<std::string> deleted{};
};

// This is import_checkpoint(), with more to tell.
ImportReport import_and_report(const Checkpoint& source, const std::filesystem::path& directory,
                               const ImportOptions& options);

}  // namespace ckpt::internal
