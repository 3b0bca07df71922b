#include "pipeline/transfer.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <utility>

#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "formats/native/chunk_codec.hpp"
#include "formats/simd.hpp"
#include "formats/tree/layout.hpp"
#include "pipeline/strided_copy.hpp"

namespace ckpt::internal {
namespace {

std::byte* start_of(const Slice& slice) { return static_cast<std::byte*>(slice.tensor->data); }

bool continues(const Slice& first, const Slice& second) {
  return first.tensor == second.tensor && first.offset + first.size == second.offset &&
         first.buffer == second.buffer && first.packed + first.size == second.packed;
}

// Returns the slices that belong to device tensors, with neighbours joined so that they take few copies.
std::vector<Slice> runs_on_devices(std::span<const Slice> slices) {
  std::vector<Slice> runs;
  for (const Slice& slice : slices) {
    if (!slice.tensor->device) continue;
    if (!runs.empty() && continues(runs.back(), slice)) {
      runs.back().size += slice.size;
    } else {
      runs.push_back(slice);
    }
  }
  return runs;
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
  if (!bytes) fail(ErrorCode::invalid_argument, "{} has an invalid shape", describe(view));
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

std::size_t bytes_to_keep_together(const Slice& slice) {
  const TensorView& tensor = *slice.tensor;
  if (slice.offset > 0 || !tensor.device || is_row_major(tensor)) return slice.size;
  const std::uint64_t whole = byte_size(tensor.dtype, tensor.shape);
  return whole <= buffer_bytes ? whole : slice.size;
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

void copy_host_slices(std::span<const Slice> slices, Direction direction) {
  for (const Slice& slice : slices) {
    if (slice.tensor->device || !slice.packed) continue;
    std::byte* live = start_of(slice) + slice.offset;
    if (!is_row_major(*slice.tensor)) {
      copy_strided_on_host(slice, direction);
    } else if (slice.packed == live) {
      continue;
    } else if (direction == Direction::out_of_tensor) {
      copy_past_cache(slice.packed, live, slice.size);
    } else {
      copy_past_cache(live, slice.packed, slice.size);
    }
  }
  finish_copies_past_cache();
}

void start_copies_aside(std::span<const Slice> slices) {
  const std::vector<Slice> runs = runs_on_devices(slices);
  for (const auto& device : devices_of(runs)) device->synchronize();
  for (const Slice& run : runs)
    run.tensor->device->copy_to_host_aside(run.packed, start_of(run) + run.offset, run.size);
}

void wait_for_copies(const CopyMarks& marks) {
  for (const auto& wait : marks) wait();
}

void Transfer::start_copies(std::span<const Slice> slices, Direction direction) {
  for (const Slice& run : runs_on_devices(slices)) {
    if (!is_row_major(*run.tensor)) {
      copy_strided_on_device(run, direction, bounce_);
    } else if (direction == Direction::out_of_tensor) {
      run.tensor->device->copy_to_host(run.packed, start_of(run) + run.offset, run.size);
    } else {
      run.tensor->device->copy_to_device(start_of(run) + run.offset, run.packed, run.size);
    }
  }
}

CopyMarks Transfer::start_device_copies(std::span<const Slice> slices, Direction direction) {
  start_copies(slices, direction);
  CopyMarks marks;
  for (const auto& device : devices_of(slices)) marks.push_back(device->mark_copies());
  return marks;
}

void Transfer::copy(std::span<const Slice> slices, Direction direction, std::size_t workers) {
  const Devices devices = devices_of(slices);
  // The trainer may have queued work on other streams, which must finish before the copies start.
  for (const auto& device : devices) device->synchronize();
  start_copies(slices, direction);

  std::vector<Job> jobs = jobs_for(slices);
  std::erase_if(jobs, [&](Job job) {
    return std::ranges::all_of(job.of(slices), [](const Slice& it) { return it.tensor->device != nullptr; });
  });
  parallel_for(jobs.size(), workers, [&](std::size_t job, std::size_t /*worker*/) {
    copy_host_slices(jobs[job].of(slices), direction);
  });
  for (const auto& device : devices) device->synchronize();
}

}  // namespace ckpt::internal
