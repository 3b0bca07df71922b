#pragma once

#include <string>
#include <vector>

#include "base/context.hpp"
#include "ckpt/convert.hpp"

namespace ckpt::internal {

struct SyncReport {
  std::vector<std::string> copied{};   // The ids of checkpoints.
  std::vector<std::string> deleted{};  // From the mirror, by the run's policy.
  std::vector<std::string> errors{};   // Each is about a checkpoint that could not be copied.
};

// Copies a run to a mirror, or from one. It can be cut short at any moment, and the next call goes on from
// there. Both contexts have the same file system, and the directory of at most one is a URL.
SyncReport sync_run(const Context& from, const Context& to, const ProgressReport& progress);

// Reads every checkpoint of the directory that its mirror has too, and replaces the damaged files. Returns
// their names below the directory. A damaged checkpoint that can't be mended gets a sentence in
// `not_recovered`.
std::vector<std::string> repair_from_mirror(const Context& context, bool dry_run,
                                            std::vector<std::string>& not_recovered);

}  // namespace ckpt::internal
