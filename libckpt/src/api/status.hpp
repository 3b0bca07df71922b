#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "ckpt/store.hpp"
#include "store/liveness.hpp"

namespace ckpt::internal {

struct Overview {
  std::vector<RunSummary> runs{};
  std::uint64_t bytes = 0;            // A file that runs share through hard links counts once.
  std::vector<std::string> errors{};  // These name the folders and runs that could not be read.
};

// Does the work of `ckpt status`. A root may also be the URL of a mirror.
Overview overview_of(const std::vector<std::filesystem::path>& roots, std::chrono::seconds stall_timeout);

// Says why a store lists no live checkpoint. It is empty if that needs no explanation, as in a new run.
std::string why_nothing_is_listed(const Store& store);

}  // namespace ckpt::internal
