#pragma once

#include <set>
#include <string>
#include <vector>

#include "api/windows.hpp"
#include "chart.hpp"
#include "ckpt/store.hpp"

namespace ckpt::cli {

// All that a report is made from.
struct RunRecord {
  std::string name;
  std::vector<CheckpointInfo> checkpoints;  // Every folder, live or not.
  std::vector<internal::Json> events;       // All except steps and readings.
  internal::History history;
  internal::Windows skipped{};
  std::set<std::string> only_in_mirror{};  // These ids have not been pruned, although they have no folder.
};

// Returns the HTML for the charts: the loss with its marks, memory, temperature, step time and each metric.
std::string charts_of(const RunRecord& run);

}  // namespace ckpt::cli
