#include "pipeline/transfer.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <string>
#include <utility>

#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "formats/native/chunk_codec.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t bounce_bytes = std::size_t{8} << 20;

std::byte* start_of(const Slice& slice) { return static_cast<std::byte*>(slice.tensor->data); }

bool is_plain_memory(const Slice& slice) { return !slice.tensor->device && is_row_major(*slice.tensor); }

bool is_in_place(const Slice& slice) {
  return is_plain_memory(slice) && slice.packed == start_of(slice) + slice.offset;
}

bool continues(const Slice& first, const Slice& second) {
  return first.tensor == second.tensor && first.offset + first.size == second.offset &&
         first.buffer == second.buffer && first.packed + first.size == second.packed;
}

void add_joined(std::vector<Slice>& runs, const Slice& slice) {
  if (!runs.empty() && continues(runs.back(), slice)) {
    runs.back().size += slice.size;
  } else {
    runs.push_back(slice);
  }
}

void for_each_block(const Slice& slice, const std::function<void(const Block&)>& visit) {
  const std::size_t element = size_of(slice.tensor->dtype);
  for_each_block(*slice.tensor, static_cast<std::int64_t>(slice.offset / element),
                 static_cast<std::int64_t>(slice.size / element), visit);
}

void copy_block(const Slice& slice, const Block& block, std::byte* strided, Direction direction) {
  const std::size_t element = size_of(slice.tensor->dtype);
  std::byte* packed = slice.packed + static_cast<std::size_t>(block.packed_offset) * element;
  if (direction == Direction::out_of_tensor) {
    gather(block, element, strided, packed);
  } else {
    scatter(block, element, strided, packed);
  }
}

std::byte* start_of(const Slice& slice, const Block& block) {
  return start_of(slice) + static_cast<std::size_t>(block.source_offset) * size_of(slice.tensor->dtype);
}

void copy_on_host(const Slice& slice, Direction direction) {
  if (!is_row_major(*slice.tensor)) {
    for_each_block(slice,
                   [&](const Block& block) { copy_block(slice, block, start_of(slice, block), direction); });
  } else if (direction == Direction::out_of_tensor) {
    std::memcpy(slice.packed, start_of(slice) + slice.offset, slice.size);
  } else {
    std::memcpy(start_of(slice) + slice.offset, slice.packed, slice.size);
  }
}

bool fits_its_whole(const TensorView& view) {
  const auto& [whole, offset, copies, copy] = *view.shard;
  if (!checked_byte_size(view.dtype, whole) || copies < 1 || copy >= copies) return false;
  if (whole.size() != view.shape.size() || offset.size() != whole.size()) return false;
  if (element_count(view.shape) == 0) return true;
  for (std::size_t d = 0; d < whole.size(); ++d) {
    if (offset[d] < 0 || offset[d] > whole[d] - view.shape[d]) return false;
  }
  return true;
}

}  // namespace

void validate(const TensorView& view) {
  const auto bytes = checked_byte_size(view.dtype, view.shape);
  if (!bytes) fail(ErrorCode::invalid_argument, "{} is no possible shape", describe(view));
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail(ErrorCode::invalid_argument, "{} has {} strides", describe(view), view.strides.size());
  }
  if (std::ranges::any_of(view.strides, [](std::int64_t stride) { return stride < 0; })) {
    fail(ErrorCode::invalid_argument, "{} has a negative stride; save a packed copy", describe(view));
  }
  if (view.shard && !fits_its_whole(view))
    fail(ErrorCode::invalid_argument, "the shard {} does not lie within its whole tensor", describe(view));
  if (*bytes > 0 && !view.data) fail(ErrorCode::invalid_argument, "{} has no memory", describe(view));
}

std::string tie_key(const TensorView& view) {
  if (element_count(view.shape) == 0) return {};
  Shape numbers{reinterpret_cast<std::intptr_t>(view.data),
                reinterpret_cast<std::intptr_t>(view.device.get()), static_cast<std::int64_t>(view.dtype)};
  const Shape strides = strides_of(view);
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    numbers.insert(numbers.end(), {view.shape[d], view.shape[d] == 1 ? 0 : strides[d]});
  }
  if (view.shard) {
    numbers.insert(numbers.end(), view.shard->whole.begin(), view.shard->whole.end());
    numbers.insert(numbers.end(), view.shard->offset.begin(), view.shard->offset.end());
  }
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(std::int64_t)};
}

Devices devices_of(std::span<const Slice> slices) {
  Devices devices;
  for (const Slice& slice : slices) {
    const auto& device = slice.tensor->device;
    if (device && std::ranges::find(devices, device) == devices.end()) devices.push_back(device);
  }
  return devices;
}

std::uint64_t total_bytes(std::span<const Slice> slices) {
  std::uint64_t bytes = 0;
  for (const Slice& slice : slices) bytes += slice.size;
  return bytes;
}

std::vector<Job> jobs_for(std::span<const Slice> slices) {
  std::vector<Job> jobs;
  std::size_t bytes = 0;
  for (std::size_t next = 0; next < slices.size(); ++next) {
    bytes += slices[next].size;
    if (jobs.empty() || bytes > chunk_bytes) {
      jobs.push_back({next, next});
      bytes = slices[next].size;
    }
    ++jobs.back().end;
  }
  return jobs;
}

void start_copies_aside(std::span<const Slice> slices) {
  std::vector<Slice> runs;
  for (const Slice& slice : slices) add_joined(runs, slice);
  for (const auto& device : devices_of(runs)) device->synchronize();
  for (const Slice& run : runs)
    run.tensor->device->copy_to_host_aside(run.packed, start_of(run) + run.offset, run.size);
}

std::size_t Transfer::place_in_window(std::span<Slice> slices) {
  std::size_t used = 0;
  std::size_t count = 0;
  for (; count < slices.size(); ++count) {
    if (is_plain_memory(slices[count])) continue;
    if (used + slices[count].size > window_bytes) break;
    used += slices[count].size;
  }
  const Devices devices = devices_of(slices.first(count));
  std::byte* next =
      used > 0 ? window_.reserve(window_bytes, devices.empty() ? nullptr : devices[0].get()) : nullptr;
  for (Slice& slice : slices.first(count)) {
    slice.packed =
        is_plain_memory(slice) ? start_of(slice) + slice.offset : std::exchange(next, next + slice.size);
  }
  return count;
}

// A framework would pack a strided tensor on the device, which takes device memory. This fetches the whole
// range that holds the elements instead, and packs them on the host.
void Transfer::copy_on_device(const Slice& slice, Direction direction) {
  Device& device = *slice.tensor->device;
  if (is_row_major(*slice.tensor)) {
    std::byte* start = start_of(slice) + slice.offset;
    if (direction == Direction::out_of_tensor) {
      device.copy_to_host(slice.packed, start, slice.size);
    } else {
      device.copy_to_device(start, slice.packed, slice.size);
    }
    return;
  }
  const std::size_t element = size_of(slice.tensor->dtype);
  std::byte* bounce = bounce_.reserve(bounce_bytes, &device);
  for_each_block(slice, [&](const Block& whole) {
    split_block(whole, static_cast<std::int64_t>(bounce_bytes / element), [&](const Block& block) {
      const std::size_t span = static_cast<std::size_t>(block.source_span()) * element;
      device.copy_to_host(bounce, start_of(slice, block), span);
      device.synchronize();
      copy_block(slice, block, bounce, direction);
      if (direction == Direction::out_of_tensor) return;
      device.copy_to_device(start_of(slice, block), bounce, span);
      device.synchronize();
    });
  });
}

void Transfer::copy(std::span<const Slice> slices, Direction direction, std::size_t workers) {
  std::vector<Slice> on_host;
  std::vector<Slice> on_device;
  for (const Slice& slice : slices) {
    if (slice.tensor->device) {
      add_joined(on_device, slice);
    } else if (!is_in_place(slice)) {
      on_host.push_back(slice);
    }
  }
  const Devices devices = devices_of(on_device);
  // The trainer may have queued work on other streams, which must finish before the copies start.
  for (const auto& device : devices) device->synchronize();
  for (const Slice& slice : on_device) copy_on_device(slice, direction);

  const std::vector<Job> jobs = jobs_for(on_host);
  parallel_for(jobs.size(), workers, [&](std::size_t job, std::size_t /*worker*/) {
    for (std::size_t next = jobs[job].first; next < jobs[job].end; ++next)
      copy_on_host(on_host[next], direction);
  });
  for (const auto& device : devices) device->synchronize();
}

}  // namespace ckpt::internal
