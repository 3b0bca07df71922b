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

// Does what import_checkpoint() does, and also reports what was pinned and deleted.
ImportReport import_and_report(const Checkpoint& source, const std::filesystem::path& directory,
                               const ImportOptions& options);

}  // namespace ckpt::internal
