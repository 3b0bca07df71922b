#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "ckpt/store.hpp"
#include "mirror/sync.hpp"

namespace ckpt::internal {

// What a run's directory last heard from its mirror.
struct MirrorSummary {
  std::string address;
  std::size_t waiting = 0;             // Checkpoints that have yet to arrive.
  std::set<std::string> only_there{};  // The ids of the live line that have no folder here.
};

// Returns nothing unless the store is a directory with a mirror. It does not contact the mirror.
std::optional<MirrorSummary> mirror_summary(const Store& store);

// Does the work of `ckpt sync`.
SyncReport sync_paths(const std::filesystem::path& from, const std::filesystem::path& to, const Logger& log,
                      const ProgressReport& progress);

}  // namespace ckpt::internal
