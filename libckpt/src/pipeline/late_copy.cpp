#include "pipeline/late_copy.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "base/parallel.hpp"
#include "base/scope_exit.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t places_per_sample = 4;
constexpr std::size_t bytes_per_place = 64;
constexpr std::size_t sample_bytes = places_per_sample * bytes_per_place;

// The places are evenly spaced, from the slice's first bytes to its last.
std::size_t offset_of(std::size_t place, const Slice& slice) {
  return (slice.size - bytes_per_place) * place / (places_per_sample - 1);
}

std::uint64_t sample_of(const std::byte* start, const Slice& slice) {
  std::array<std::byte, sample_bytes> sample{};
  if (slice.size <= sample.size()) return checksum_of(ByteSpan(start, slice.size));
  for (std::size_t place = 0; place < places_per_sample; ++place)
    std::memcpy(sample.data() + place * bytes_per_place, start + offset_of(place, slice), bytes_per_place);
  return checksum_of(sample);
}

const std::byte* live_start(const Slice& slice) {
  return static_cast<const std::byte*>(slice.tensor->data) + slice.offset;
}

// Training waits for this, and each place is a cache miss. So the places of later slices are prefetched.
std::vector<std::uint64_t> live_samples_of(const std::vector<Slice>& slices) {
  constexpr std::size_t ahead = 4;
  std::vector<std::uint64_t> samples(slices.size());
  for (std::size_t next = 0; next < slices.size(); ++next) {
    const Slice& later = slices[std::min(next + ahead, slices.size() - 1)];
    for (std::size_t place = 0; place < places_per_sample && later.size > sample_bytes; ++place) {
      __builtin_prefetch(live_start(later) + offset_of(place, later));
      __builtin_prefetch(live_start(later) + offset_of(place, later) + bytes_per_place - 1);
    }
    samples[next] = sample_of(live_start(slices[next]), slices[next]);
  }
  return samples;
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
    if (is_late && !tensor.device && is_row_major(tensor)) sampled_.push_back(slice);
  }
  samples_ = live_samples_of(sampled_);
  transfer.copy(at_once, Direction::out_of_tensor, workers);
  devices_ = devices_of(on_device);
  uses_devices_ = !devices_.empty();
  start_copies_aside(on_device);
  // One core is left for the trainer. If no thread can be started, the first to wait does the copy.
  host_copy_ =
      std::async(std::launch::async | std::launch::deferred, [this, workers, trainers_core = CoreInUse()] {
        trainers_core.move_away();
        Transfer().copy(on_host_, Direction::out_of_tensor, std::max<std::size_t>(workers - 1, 1));
        for (const Slice& slice : sampled_) copied_samples_.push_back(sample_of(slice.packed, slice));
      });
  snapshot.release_tensors();
}

// Threads may share the state of a future, but each needs its own copy of the future.
void LateCopy::wait_for_host() const { std::shared_future(host_copy_).get(); }

const TensorView* LateCopy::find_changed(Compare compare) const {
  const std::vector<std::uint64_t> now = live_samples_of(sampled_);
  for (std::size_t next = 0; next < sampled_.size(); ++next) {
    if (now[next] != samples_[next] || copied_samples_[next] != samples_[next]) return sampled_[next].tensor;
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
  return path_of_tensor(snapshot_.state,
                        snapshot_.whole_of(static_cast<std::size_t>(changed - live_.data())));
}

}  // namespace ckpt::internal
