#pragma once

#include <string>
#include <vector>

#include "base/log.hpp"
#include "pipeline/tensor_reader.hpp"
#include "state/tracked.hpp"

namespace ckpt::internal {

struct Selection {
  std::vector<std::string> only{};
  std::vector<std::string> skip{};
  bool weights_only = false;
  int rank = 0;
  bool is_added_rank = false;  // the checkpoint has nothing of its own for it
};

// Checks every selected part against the checkpoint, and throws ErrorCode::mismatch with the whole list.
// Only then sets `changed` and restores.
void restore(Tracked& tracked, TensorReader& reader, const Selection& selection, const Log& log,
             bool& changed);

// What a checkpoint of another number of ranks can't give back; empty if the number is the same.
std::string world_size_change(const Tracked& tracked, const Metadata& saved, int ranks);

// One line for each leaf that differs.
std::vector<std::string> config_differences(const Value& saved, const Value& now);

}  // namespace ckpt::internal
