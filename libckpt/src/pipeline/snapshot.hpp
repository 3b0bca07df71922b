#pragma once

#include <string>
#include <vector>

#include "formats/native/index.hpp"
#include "pipeline/partition.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// Memory for a copy of the whole state, kept from one save to the next.
class Staging {
 public:
  // What `place` would have to allocate.
  std::uint64_t missing_bytes(std::span<const Slice> slices) const;
  void place(std::span<Slice> slices);
  void release() { slabs_.clear(); }

 private:
  std::vector<HostBuffer> slabs_;
};

// A state tree taken apart for writing. It points into the live tensors until it is staged.
struct Snapshot {
  // Throws ErrorCode::invalid_argument, with the path, for what can't be stored.
  Snapshot(const Map& live_state, const Value& run_config, Partition own_partition = {});
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  // Copies the tensors and lets go of them.
  void stage(Staging& staging, Transfer& transfer, std::size_t workers);
  void release_tensors();

  Partition partition;
  Map state;  // its tensors are SavedTensor nodes that hold only their place in `tensors`
  Value config;
  std::string trees;                // those two, encoded
  std::vector<TensorView> tensors;  // tied ones once
  std::vector<bool> is_written;     // by this rank
  std::vector<std::string> names;   // by which ranks speak of a tensor; empty for a rank that is alone
  std::vector<Slice> chunks;        // of those that are written, in the order of `tensors`
  std::uint64_t bytes = 0;
  bool staged = false;
};

}  // namespace ckpt::internal
