#pragma once

#include <vector>

#include "store/catalog.hpp"
#include "store/liveness.hpp"

namespace ckpt::internal {

struct Survey {
  RunSummary summary{};
  std::vector<SharedFile> shared{};  // The hard-linked files that `summary.bytes` includes, each once.
};

// Opens a catalog for survey_run(), which reads no more of the log than its end. A fault in state.json goes
// into `problems`.
Catalog catalog_for_survey(const Context& context, std::vector<std::string>& problems);

// Fills in all but the fields about the mirror, and `needs_attention`.
Survey survey_run(const Catalog& catalog, const Liveness& trainer, std::vector<std::string> problems = {});

}  // namespace ckpt::internal
