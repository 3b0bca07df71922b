#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "formats/native/index.hpp"
#include "pipeline/handover.hpp"
#include "pipeline/partition.hpp"
#include "pipeline/staging.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// A state tree that is split into tensors and chunks for writing. It points into the live tensors until it is
// staged, and only into staging memory after that. A chunk has no `packed` memory unless it is staged.
struct Snapshot {
  // Throws ErrorCode::invalid_argument for a value that can't be stored, and names its path.
  Snapshot(Map live_state, const Value& run_config, Partition own_partition = {});
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  // Copies the tensors into staging memory, and then releases them.
  void stage(Staging& staging, Transfer& transfer, std::size_t workers);
  // Drops the references to the live tensors, and marks the snapshot as staged. The copy must be complete.
  void release_tensors();
  // Lets the training thread go on. The writing thread calls this once it no longer needs the live tensors. A
  // second call does nothing.
  void release_trainer(Handover& trainer);

  // Returns the position of the state's own tensor that `id` is, or is a box of.
  std::size_t whole_of(std::size_t id) const {
    return id < is_written.size() ? id : wholes[id - is_written.size()];
  }

  Partition partition;
  Map state;  // Its tensors are SavedTensor nodes that hold only their position in `tensors`.
  Value config;
  std::string trees;  // The encoding of `state` and `config`.
  // Tied tensors appear once. After the state's own tensors come the boxes of those that are written in
  // several pieces (see boxes_to_stream()), each as a shard.
  std::vector<TensorView> tensors;
  std::vector<std::size_t> wholes;  // For each of those boxes, the position of its tensor.
  std::vector<bool> is_written;     // Whether this rank writes each of the state's own tensors.
  std::vector<std::string> names;   // Each tensor's name on all ranks. Empty if there is only one rank.
  std::vector<Slice> chunks;        // The chunks that this rank writes, in the order of `tensors`.
  std::uint64_t bytes = 0;
  bool staged = false;
};

}  // namespace ckpt::internal
