#pragma once

#include "chart.hpp"
#include "ckpt/store.hpp"

namespace ckpt::cli {

// All that a report is made from.
struct RunRecord {
  std::string name;
  std::vector<CheckpointInfo> checkpoints;  // every folder
  std::vector<internal::Json> events;       // but for measurements
  internal::History history;
};

// As HTML: the loss with its marks, memory, temperature, step time and each metric.
std::string charts_of(const RunRecord& run);

}  // namespace ckpt::cli
