#pragma once

#include <future>
#include <optional>

#include "pipeline/snapshot.hpp"

namespace ckpt::internal {

// Stages a snapshot's steady tensors while training goes on, and the others at once.
class LateCopy {
 public:
  LateCopy(Snapshot& snapshot, Staging& staging, Transfer& transfer, std::size_t workers);

  // Waits for the copy, and lets go of the live tensors. Returns the path of one that is seen to have
  // changed.
  std::optional<std::string> finish();

 private:
  // The last bytes of a tensor in host memory, as they were at the start. They give away most writes that
  // no version counter shows.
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
