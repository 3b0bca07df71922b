#pragma once

#include <string>
#include <vector>

#include "base/log.hpp"
#include "pipeline/tensor_reader.hpp"
#include "state/tracked.hpp"

namespace ckpt::internal {

// Which parts of a checkpoint a restore takes, and for which rank.
struct Selection {
  std::vector<std::string> only{};
  std::vector<std::string> skip{};
  std::vector<std::string> allow_missing{};
  bool weights_only = false;
  int rank = 0;
  // The checkpoint was saved without this rank, so it has no per-rank state for it.
  bool is_added_rank = false;
  bool is_backup = false;  // The state is put back as it was a moment ago, so nothing is worth a warning.
  bool keep_new_options = false;
};

// Checks every selected part against the checkpoint, and throws ErrorCode::mismatch with all that does not
// fit. Only after that does it set `changed` and restore, so the caller knows whether an error left the state
// untouched.
void restore(Tracked& tracked, TensorReader& reader, const Selection& asked, const Log& log, bool& changed);

// Describes what can't be restored from a checkpoint that another number of ranks saved. Returns an empty
// string if the number is the same.
std::string world_size_change(const Tracked& tracked, const Metadata& saved, int ranks);

// Returns one line for each leaf that differs.
std::vector<std::string> config_differences(const Value& saved, const Value& now);

}  // namespace ckpt::internal
