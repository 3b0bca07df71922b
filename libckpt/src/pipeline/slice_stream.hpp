#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "pipeline/host_buffer.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// Lets worker threads read or fill slices as packed host memory, without a copy of the whole state. Slices of
// device tensors and of strided tensors pass through a ring of buffers. While the workers are busy with some
// of those, the calling thread has the device fill or empty the others.
//
// Invariant: only the calling thread calls a Device, and no copy is under way once run() has ended.
class SliceStream {
 public:
  using Work = std::function<void(Job job, std::size_t worker)>;

  // Calls `work` for each job of `slices`, in about their order, with `packed` set. That memory is valid only
  // during the call. Either all slices have `packed` already, or none. If a tensor has no memory, its slices
  // get none.
  void run(std::span<Slice> slices, Direction direction, std::size_t workers, const Work& work);

 private:
  class Ring;

  std::vector<HostBuffer> buffers_;  // They are kept, so that a save under memory pressure finds them ready.
  Transfer transfer_;
};

}  // namespace ckpt::internal
