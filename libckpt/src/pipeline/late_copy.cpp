#include "pipeline/late_copy.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t sample_bytes = 64;

std::uint64_t sample_of(const std::byte* start, const Slice& slice) {
  return checksum_of(ByteSpan(start, slice.size).last(std::min(sample_bytes, slice.size)));
}

const std::byte* live_start(const Slice& slice) {
  return static_cast<const std::byte*>(slice.tensor->data) + slice.offset;
}

}  // namespace

LateCopy::LateCopy(Snapshot& snapshot, Staging& staging, Transfer& transfer, std::size_t workers)
    : snapshot_(snapshot) {
  staging.place(snapshot.chunks);
  std::vector<Slice> at_once, on_device;
  for (const Slice& slice : snapshot.chunks) {
    const TensorView& tensor = *slice.tensor;
    // A strided tensor on a device is copied at once, because this thread has to fetch it piece by piece.
    const bool is_late = tensor.steady && (!tensor.device || is_row_major(tensor));
    if (!is_late) {
      at_once.push_back(slice);
    } else if (tensor.device) {
      on_device.push_back(slice);
    } else {
      on_host_.push_back(slice);
    }
    if (is_late && !tensor.device && is_row_major(tensor) &&
        slice.offset + slice.size == byte_size(tensor.dtype, tensor.shape))
      samples_.push_back({&slice, sample_of(live_start(slice), slice)});
  }
  transfer.copy(at_once, Direction::out_of_tensor, workers);
  devices_ = devices_of(on_device);
  start_copies_aside(on_device);
  // One core is left for the trainer. If no thread can be started, finish() does the copy.
  host_copy_ = std::async(std::launch::async | std::launch::deferred, [this, workers] {
    Transfer().copy(on_host_, Direction::out_of_tensor, std::max<std::size_t>(workers - 1, 1));
  });
}

std::optional<std::string> LateCopy::finish() {
  host_copy_.get();
  for (const auto& device : devices_) device->synchronize();
  const auto changed = std::ranges::find_if(samples_, [](const Sample& it) {
    return sample_of(live_start(*it.slice), *it.slice) != it.checksum ||
           sample_of(it.slice->packed, *it.slice) != it.checksum;
  });
  snapshot_.release_tensors();
  if (changed == samples_.end()) return std::nullopt;
  return path_of_tensor(snapshot_.state,
                        static_cast<std::size_t>(changed->slice->tensor - snapshot_.tensors.data()));
}

}  // namespace ckpt::internal
