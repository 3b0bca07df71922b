#pragma once

#include <string>
#include <vector>

#include "formats/native/index.hpp"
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
  Snapshot(const Map& state, const Value& config);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  // Copies the tensors and lets go of them.
  void stage(Staging& staging, Transfer& transfer, std::size_t workers);

  std::string trees;
  std::vector<TensorView> tensors;  // tied ones once
  std::vector<Slice> chunks;        // in the order of `tensors`
  std::uint64_t bytes = 0;
  bool staged = false;
};

}  // namespace ckpt::internal
