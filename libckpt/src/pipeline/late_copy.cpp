#include "pipeline/late_copy.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "base/scope_exit.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t places_per_sample = 4;
constexpr std::size_t bytes_per_place = 64;

// The places are evenly spaced, from the slice's first bytes to its last.
std::uint64_t sample_of(const std::byte* start, const Slice& slice) {
  std::array<std::byte, places_per_sample * bytes_per_place> sample{};
  if (slice.size <= sample.size()) return checksum_of(ByteSpan(start, slice.size));
  for (std::size_t place = 0; place < places_per_sample; ++place) {
    const std::size_t offset = (slice.size - bytes_per_place) * place / (places_per_sample - 1);
    std::memcpy(sample.data() + place * bytes_per_place, start + offset, bytes_per_place);
  }
  return checksum_of(sample);
}

const std::byte* live_start(const Slice& slice) {
  return static_cast<const std::byte*>(slice.tensor->data) + slice.offset;
}

}  // namespace

LateCopy::LateCopy(Snapshot& snapshot, Staging& staging, Transfer& transfer, std::size_t workers)
    : snapshot_(snapshot), live_(snapshot.tensors) {
  staging.place(snapshot.chunks);
  std::vector<Slice> at_once, on_device;
  for (Slice slice : snapshot.chunks) {
    slice.tensor = live_.data() + (slice.tensor - snapshot.tensors.data());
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
    if (is_late && !tensor.device && is_row_major(tensor))
      samples_.push_back({slice, sample_of(live_start(slice), slice)});
  }
  transfer.copy(at_once, Direction::out_of_tensor, workers);
  devices_ = devices_of(on_device);
  uses_devices_ = !devices_.empty();
  start_copies_aside(on_device);
  // One core is left for the trainer. If no thread can be started, the first to wait does the copy.
  host_copy_ = std::async(std::launch::async | std::launch::deferred, [this, workers] {
    Transfer().copy(on_host_, Direction::out_of_tensor, std::max<std::size_t>(workers - 1, 1));
  });
  snapshot.release_tensors();
}

// Threads may share the state of a future, but each needs its own copy of the future.
void LateCopy::wait_for_host() const { std::shared_future(host_copy_).get(); }

const TensorView* LateCopy::find_changed(Compare compare) const {
  for (const auto& [slice, checksum] : samples_) {
    if (sample_of(live_start(slice), slice) != checksum || sample_of(slice.packed, slice) != checksum)
      return slice.tensor;
  }
  if (compare == Compare::samples) return nullptr;
  const auto changed = std::ranges::find_if(on_host_, [](const Slice& it) {
    return is_row_major(*it.tensor) && std::memcmp(live_start(it), it.packed, it.size) != 0;
  });
  return changed == on_host_.end() ? nullptr : changed->tensor;
}

std::optional<std::string> LateCopy::finish(Compare compare) {
  const ScopeExit release([this] {
    live_.clear();
    devices_.clear();
  });
  wait_for_host();
  for (const auto& device : devices_) device->synchronize();
  const TensorView* changed = find_changed(compare);
  if (!changed) return std::nullopt;
  return path_of_tensor(snapshot_.state, static_cast<std::size_t>(changed - live_.data()));
}

}  // namespace ckpt::internal
