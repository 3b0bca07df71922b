#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "store/catalog.hpp"
#include "store/liveness.hpp"

namespace ckpt::internal {

struct Survey {
  RunSummary summary{};
  std::vector<SharedFile> shared{};  // The hard-linked files that `summary.bytes` includes, each once.
};

// Fills in all but the fields about the mirror, and `needs_attention`.
Survey survey_run(const Catalog& catalog, const Liveness& trainer, std::vector<std::string> problems = {});

// Does that for a local run, and also returns the catalog that it has read.
std::pair<Catalog, Survey> survey_directory(const Context& context, std::chrono::seconds stall_timeout);

}  // namespace ckpt::internal
