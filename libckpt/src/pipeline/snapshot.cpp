#include "pipeline/snapshot.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

// Pinned allocators round up to a power of two, so one large buffer could waste as much again.
constexpr std::size_t slab_bytes = std::size_t{64} << 20;
constexpr std::size_t cache_line = 64;

// Calls `place` for each slice, and returns the size of each slab.
template <typename Place>
std::vector<std::size_t> lay_out(std::span<const Slice> slices, Place place) {
  std::vector<std::size_t> slabs;
  for (std::size_t next = 0; next < slices.size(); ++next) {
    if (slabs.empty() || slabs.back() + slices[next].size > slab_bytes) slabs.push_back(0);
    place(next, slabs.size() - 1, slabs.back());
    slabs.back() += (slices[next].size + cache_line - 1) / cache_line * cache_line;
  }
  for (std::size_t& size : slabs) size = std::bit_ceil(size);
  return slabs;
}

std::vector<std::size_t> slab_sizes(std::span<const Slice> slices) {
  return lay_out(slices, [](std::size_t, std::size_t, std::size_t) {});
}

}  // namespace

std::uint64_t Staging::missing_bytes(std::span<const Slice> slices) const {
  const std::vector<std::size_t> sizes = slab_sizes(slices);
  std::uint64_t missing = 0;
  for (std::size_t slab = 0; slab < sizes.size(); ++slab) {
    missing += sizes[slab] - std::min(sizes[slab], slab < slabs_.size() ? slabs_[slab].size() : 0);
  }
  return missing;
}

void Staging::place(std::span<Slice> slices) {
  const std::vector<std::size_t> sizes = slab_sizes(slices);
  const Devices devices = devices_of(slices);
  slabs_.resize(sizes.size());
  lay_out(slices, [&](std::size_t slice, std::size_t slab, std::size_t offset) {
    slices[slice].packed =
        slabs_[slab].reserve(sizes[slab], devices.empty() ? nullptr : devices[0].get()) + offset;
    slices[slice].buffer = slab;
  });
}

Snapshot::Snapshot(const Map& state, const Value& config) {
  std::unordered_map<std::string, std::size_t> ids;
  const auto number_tensor = [&](const std::string& path, const Value& leaf) -> Value {
    if (leaf.get_if<SavedTensor>()) fail(ErrorCode::invalid_argument, "{}: load it before you save it", path);
    const auto* view = leaf.get_if<TensorView>();
    if (!view) return leaf;
    with_context(path, [&] { validate(*view); });
    const std::string key = tie_key(*view);
    const std::size_t id = key.empty() ? tensors.size() : ids.try_emplace(key, tensors.size()).first->second;
    if (id == tensors.size()) tensors.push_back(*view);
    return SavedTensor{.id = id};
  };
  Map numbered;
  for (const auto& [name, value] : state)
    numbered.set(name, map_leaves(value, to_string(name), number_tensor));
  if (tensors.size() > limits::tensors) {
    fail(ErrorCode::invalid_argument, "the state has {} tensors; the limit is {}", tensors.size(),
         limits::tensors);
  }
  trees = encode_trees(std::move(numbered), config);

  for (const TensorView& tensor : tensors) {
    const std::uint64_t size = byte_size(tensor.dtype, tensor.shape);
    for (std::uint64_t offset = 0; offset < size; offset += chunk_bytes) {
      chunks.push_back({&tensor, offset, std::min<std::size_t>(chunk_bytes, size - offset)});
    }
    bytes += size;
  }
}

void Snapshot::stage(Staging& staging, Transfer& transfer, std::size_t workers) {
  staging.place(chunks);
  transfer.copy(chunks, Direction::out_of_tensor, workers);
  for (TensorView& tensor : tensors) tensor = {.dtype = tensor.dtype, .shape = std::move(tensor.shape)};
  staged = true;
}

}  // namespace ckpt::internal
