#pragma once

#include <cstddef>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pipeline/snapshot_writer.hpp"
#include "pipeline/written.hpp"

// Each rank describes what it has written, and the leader merges the descriptions into the checkpoint's
// index.
namespace ckpt::internal {

// Pairs the name by which all ranks know a tensor with its position in Written::tensors.
using NamedTensorIds = std::vector<std::pair<std::string, std::size_t>>;
// Encodes what this rank has written. `named_tensors` lists its pieces of the tensors that all ranks know by
// name. `own` is a tree whose tensors belong to this rank alone. Both refer to tensors by their position in
// `written`.
Value encode_rank_output(const Written& written, const NamedTensorIds& named_tensors, const Map& own);

// Merges the results of encode_rank_output() from all ranks.
// Invariant: the pieces of each named tensor cover it exactly, and the chunks cover the files exactly.
class MergedOutputs {
 public:
  // `outputs` is in the order of the ranks. Throws ErrorCode::mismatch unless every tensor is written exactly
  // once.
  explicit MergedOutputs(const List& outputs);

  SavedTensor named(const std::string& name) const;

  Written written;
  std::vector<Map> own;  // Indexed by rank.

 private:
  void add(const Map& output);

  std::unordered_map<std::string, std::size_t> ids_;
};

}  // namespace ckpt::internal
