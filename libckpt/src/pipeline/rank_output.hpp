#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "pipeline/snapshot_writer.hpp"

// What each rank has written, on its way into the checkpoint's one index.
namespace ckpt::internal {

// `boxes` are this rank's pieces of tensors that all ranks know by those names. `own` is a tree whose
// tensors are this rank's alone. Both refer to tensors by their place in `written`.
using NamedTensorIds = std::vector<std::pair<std::string, std::size_t>>;
Value encode_rank_output(const Written& written, const NamedTensorIds& named_tensors, const Map& own);

class MergedOutputs {
 public:
  // Throws ErrorCode::mismatch unless every tensor is written exactly once.
  explicit MergedOutputs(const List& outputs);

  SavedTensor named(const std::string& name) const;

  Written written;
  std::vector<Map> own;  // by rank

 private:
  void add(const Map& output);

  std::unordered_map<std::string, std::size_t> ids_;
};

}  // namespace ckpt::internal
