#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "formats/native/index.hpp"
#include "pipeline/handover.hpp"
#include "pipeline/host_buffer.hpp"
#include "pipeline/partition.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// Owns the host memory for a copy of the state, and keeps it from one save to the next.
class Staging {
 public:
  // Returns how many more bytes place() would have to allocate.
  std::uint64_t missing_bytes(std::span<const Slice> slices) const;
  // Returns the most slices from the end that have at most `max_bytes`, and need at most `spare_bytes` more.
  std::span<Slice> last_that_fit(std::span<Slice> slices, std::uint64_t max_bytes,
                                 std::uint64_t spare_bytes) const;
  // Points each slice's `packed` into the staging memory, and allocates more if needed.
  void place(std::span<Slice> slices);
  void release() { slabs_.clear(); }

 private:
  std::vector<HostBuffer> slabs_;
};

// A state tree that is split into tensors and chunks for writing. It points into the live tensors until it is
// staged, and only into staging memory after that. A chunk has no `packed` memory unless it is staged.
struct Snapshot {
  // Throws ErrorCode::invalid_argument for a value that can't be stored, and names its path.
  Snapshot(const Map& live_state, const Value& run_config, Partition own_partition = {});
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  // Copies the tensors into staging memory, and then releases them.
  void stage(Staging& staging, Transfer& transfer, std::size_t workers);
  // Drops the references to the live tensors, and marks the snapshot as staged. The copy must be complete.
  void release_tensors();
  // For the writing thread, once it needs the live tensors no more. A second call does nothing.
  void release_trainer(Handover& trainer);

  Partition partition;
  Map state;  // Its tensors are SavedTensor nodes that hold only their position in `tensors`.
  Value config;
  std::string trees;                // The encoding of `state` and `config`.
  std::vector<TensorView> tensors;  // Tied tensors appear once.
  std::vector<bool> is_written;     // Whether this rank writes each tensor.
  std::vector<std::string> names;   // Each tensor's name on all ranks. Empty if there is only one rank.
  std::vector<Slice> chunks;        // The chunks that this rank writes, in the order of `tensors`.
  std::uint64_t bytes = 0;
  bool staged = false;
};

}  // namespace ckpt::internal
