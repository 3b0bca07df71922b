#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/snapshot.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// Copies a snapshot's steady tensors (see TensorView::steady) into staging memory while training goes on. The
// constructor copies the other tensors before it returns.
class LateCopy {
 public:
  LateCopy(Snapshot& snapshot, Staging& staging, Transfer& transfer, std::size_t workers);

  // Waits for the copy, and releases the live tensors. If a tensor is found to have changed during the copy,
  // returns its path.
  std::optional<std::string> finish();

 private:
  // The checksum of a host tensor's last bytes when the copy began. It detects most of the writes that a
  // framework's version counter misses.
  struct Sample {
    const Slice* slice;
    std::uint64_t checksum;
  };

  Snapshot& snapshot_;
  std::vector<Slice> on_host_;
  std::vector<Sample> samples_;
  Devices devices_;
  std::future<void> host_copy_;
};

}  // namespace ckpt::internal
