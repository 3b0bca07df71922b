#include "pipeline/staging.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <utility>

namespace ckpt::internal {
namespace {

// Staging memory comes in slabs, because pinned allocators round sizes up to a power of two. One large buffer
// could therefore take twice the memory that it needs.
constexpr std::size_t slab_bytes = std::size_t{64} << 20;
constexpr std::size_t cache_line = 64;
constexpr std::size_t smallest_page = 4096;
constexpr std::size_t huge_page = std::size_t{2} << 20;

// Calls `place` for each slice, and returns the bytes that are used of each slab.
template <typename Place>
std::vector<std::size_t> lay_out(std::span<const Slice> slices, Place place) {
  std::vector<std::size_t> slabs;
  for (std::size_t next = 0; next < slices.size(); ++next) {
    if (slabs.empty() || slabs.back() + bytes_to_keep_together(slices[next]) > slab_bytes) slabs.push_back(0);
    place(next, slabs.size() - 1, slabs.back());
    slabs.back() += (slices[next].size + cache_line - 1) / cache_line * cache_line;
  }
  return slabs;
}

std::vector<std::size_t> slab_sizes(std::span<const Slice> slices) {
  return lay_out(slices, [](std::size_t, std::size_t, std::size_t) {});
}

void touch_pages(std::span<std::byte> range) {
  for (std::size_t offset = 0; offset < range.size(); offset += smallest_page) range[offset] = std::byte{0};
}

// After MADV_FREE a page stays in place, but the kernel may take it until it is written again.
void borrow_pages(const std::stop_token& stop, const std::vector<std::span<std::byte>>& ranges) {
  for (const std::span<std::byte> range : ranges) {
    for (std::size_t done = 0; done < range.size(); done += huge_page) {
      const std::span<std::byte> part = range.subspan(done, std::min(huge_page, range.size() - done));
      if (stop.stop_requested()) return;
      touch_pages(part);
      if (madvise(part.data(), part.size(), MADV_FREE) != 0) return;
    }
  }
}

}  // namespace

std::uint64_t Staging::missing_bytes(const std::vector<std::size_t>& sizes) const {
  std::uint64_t missing = 0;
  for (std::size_t slab = 0; slab < sizes.size(); ++slab) {
    const std::size_t size = std::bit_ceil(sizes[slab]);
    const bool is_held = slab < slabs_.size() && (!is_on_loan_ || slabs_[slab].is_pinned());
    missing += size - std::min(size, is_held ? slabs_[slab].size() : 0);
  }
  return missing;
}

std::uint64_t Staging::missing_bytes(std::span<const Slice> slices) const {
  return missing_bytes(slab_sizes(slices));
}

std::span<Slice> Staging::last_that_fit(std::span<Slice> slices, std::uint64_t max_bytes,
                                        std::uint64_t spare_bytes) const {
  const auto is_too_early = [&](std::size_t first) {
    return total_bytes(slices.subspan(first)) > max_bytes ||
           missing_bytes(slices.subspan(first)) > spare_bytes;
  };
  const auto starts = std::views::iota(std::size_t{0}, slices.size());
  return slices.last(
      static_cast<std::size_t>(starts.end() - std::ranges::partition_point(starts, is_too_early)));
}

void Staging::place(std::span<Slice> slices) {
  stop_preparing();
  const std::vector<std::size_t> sizes = slab_sizes(slices);
  const Devices devices = devices_of(slices);
  slabs_.resize(sizes.size());
  lay_out(slices, [&](std::size_t slice, std::size_t slab, std::size_t offset) {
    slices[slice].packed =
        slabs_[slab].reserve(std::bit_ceil(sizes[slab]), devices.empty() ? nullptr : devices[0].get()) +
        offset;
    slices[slice].buffer = slab;
  });
  // A device's writes might not cancel MADV_FREE, so the processor writes to each page first.
  if (!std::exchange(is_on_loan_, false) || devices.empty()) return;
  for (HostBuffer& slab : slabs_) {
    if (!slab.is_pinned()) touch_pages({slab.reserve(slab.size(), nullptr), slab.size()});
  }
}

void Staging::release() {
  stop_preparing();
  slabs_.clear();
}

void Staging::stop_preparing() {
  toucher_ = {};
  planned_.clear();
  next_planned_ = 0;
  pinner_.reset();
}

void Staging::prepare(std::uint64_t bytes, std::uint64_t spare_bytes, std::shared_ptr<Device> device) {
  bytes += bytes / 128;  // The end of each slab stays unused if the next chunk does not fit there.
  std::vector<std::size_t> sizes(bytes / slab_bytes, slab_bytes);
  if (bytes % slab_bytes > 0) sizes.push_back(bytes % slab_bytes);
  if (missing_bytes(sizes) > spare_bytes) return;
  stop_preparing();
  planned_ = std::move(sizes);
  is_on_loan_ = true;
  pinner_ = std::move(device);
  slabs_.resize(std::max(slabs_.size(), planned_.size()));
}

void Staging::go_on_preparing(double calls_left) {
  if (!has_plan()) return;
  // The plan is taken out, so that it is dropped if an allocation fails.
  std::vector<std::size_t> planned = std::exchange(planned_, {});
  double share = std::max(std::ceil(static_cast<double>(planned.size() - next_planned_) / calls_left), 1.0);
  std::vector<std::span<std::byte>> unpinned;
  for (; next_planned_ < planned.size() && (share > 0 || !unpinned.empty()); ++next_planned_) {
    HostBuffer& slab = slabs_[next_planned_];
    const std::size_t size = std::bit_ceil(planned[next_planned_]);
    if (!slab.holds(size, pinner_.get())) --share;
    std::byte* memory = slab.reserve(size, pinner_.get());
    const std::size_t huge_pages = (planned[next_planned_] + huge_page - 1) / huge_page;
    if (!slab.is_pinned()) unpinned.emplace_back(memory, std::min(size, huge_pages * huge_page));
  }
  planned_ = std::move(planned);
  if (!unpinned.empty()) toucher_ = std::jthread(borrow_pages, std::move(unpinned));
}

}  // namespace ckpt::internal
