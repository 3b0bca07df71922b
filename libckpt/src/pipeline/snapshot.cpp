#include "pipeline/snapshot.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <ranges>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/tagged.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/scattered.hpp"

namespace ckpt::internal {
namespace {

// Staging memory comes in slabs, because pinned allocators round sizes up to a power of two. One large buffer
// could therefore take twice the memory that it needs.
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

// Returns, for each tensor, whether this rank writes it. Every rank computes the same assignment. Replicated
// tensors go, largest first, to the least loaded rank. Among the ranks that hold the same shard, a hash of
// its name picks one.
std::vector<bool> assign_writes(const Snapshot& snapshot) {
  std::vector<bool> is_ours(snapshot.tensors.size(), true);
  std::vector<std::tuple<std::uint64_t, std::string_view, std::size_t>> replicated;
  for (std::size_t id = 0; id < snapshot.tensors.size(); ++id) {
    const TensorView& tensor = snapshot.tensors[id];
    if (tensor.shard) {
      const auto copies = static_cast<std::uint64_t>(tensor.shard->copies);
      is_ours[id] =
          static_cast<int>(checksum_of(bytes_of(snapshot.names[id])) % copies) == tensor.shard->copy;
    } else if (!tensor.per_rank) {
      replicated.emplace_back(byte_size(tensor.dtype, tensor.shape), snapshot.names[id], id);
    }
  }
  std::ranges::sort(replicated, std::greater());
  using Load = std::pair<std::uint64_t, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int rank = 0; rank < snapshot.partition.world_size; ++rank) loads.emplace(0, rank);
  for (const auto& [size, name, id] : replicated) {
    const auto [load, rank] = loads.top();
    loads.pop();
    loads.emplace(load + size, rank);
    is_ours[id] = rank == snapshot.partition.rank;
  }
  return is_ours;
}

// Moves the boxes of a scattered part into the snapshot's tensors. All boxes of one tensor get the same name,
// by which the leader joins them. Returns the part with only those names left.
Value take_boxes(Snapshot& snapshot, const std::string& part, const Value& tree) {
  if (snapshot.partition.world_size == 1)
    fail(ErrorCode::invalid_argument, "{} is sharded, and only all ranks together can save it", part);
  std::unordered_set<std::string> taken;
  return map_tagged(tree, boxes_tag, [&](const Value& content) -> Value {
    const List& fields = content.as<Tuple>().items;
    const std::string name = child_path(part, fields.at(0).as<std::string>());
    const bool is_tied = !taken.insert(name).second;
    for (const Value& box : is_tied ? List() : fields.at(1).as<List>()) {
      with_context(name, [&] { validate(box.as<TensorView>()); });
      snapshot.tensors.push_back(box.as<TensorView>());
      snapshot.names.push_back(name);
    }
    return Tagged(boxes_tag, name);
  });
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
  const std::vector<std::size_t> sizes = slab_sizes(slices);
  const Devices devices = devices_of(slices);
  slabs_.resize(sizes.size());
  lay_out(slices, [&](std::size_t slice, std::size_t slab, std::size_t offset) {
    slices[slice].packed =
        slabs_[slab].reserve(sizes[slab], devices.empty() ? nullptr : devices[0].get()) + offset;
    slices[slice].buffer = slab;
  });
}

Snapshot::Snapshot(const Map& live_state, const Value& run_config, Partition own_partition)
    : partition(own_partition), config(run_config) {
  std::unordered_map<std::string, std::size_t> ids;
  std::unordered_set<std::string> taken_names;
  const auto number_tensor = [&](const std::string& path, const Value& leaf) -> Value {
    if (leaf.get_if<SavedTensor>()) fail(ErrorCode::invalid_argument, "{}: load it before you save it", path);
    const auto* view = leaf.get_if<TensorView>();
    if (!view) return leaf;
    with_context(path, [&] { validate(*view); });
    if (partition.world_size == 1 && !partition.prepartitioned && view->whole_shape() != view->shape)
      fail(ErrorCode::invalid_argument, "{} is a shard, which only all ranks together can save", path);
    std::string key = partition.prepartitioned && view->shard ? "" : tie_key(*view);
    if (!key.empty() && partition.world_size > 1 && view->per_rank) key += '!';
    const std::size_t id = key.empty() ? tensors.size() : ids.try_emplace(key, tensors.size()).first->second;
    if (id < tensors.size()) {
      tensors[id].steady &= view->steady;
      return SavedTensor{.id = id};
    }
    tensors.push_back(*view);
    if (partition.world_size > 1) {
      std::string& name = names.emplace_back(path);
      // Paths can collide: the keys 1 and "1" give the same one.
      while (!taken_names.insert(name).second) name += "'";
    }
    return SavedTensor{.id = id};
  };
  for (const auto& [name, value] : live_state) {
    const std::string part = to_string(name);
    if (!partition.prepartitioned && is_scattered(value)) {
      state.set(name, map_leaves(take_boxes(*this, part, value), part, number_tensor));
    } else {
      state.set(name, map_leaves(value, part, number_tensor));
    }
  }
  if (tensors.size() > limits::tensors) {
    fail(ErrorCode::invalid_argument, "the state has {} tensors; the limit is {}", tensors.size(),
         limits::tensors);
  }
  trees = encode_trees(state, config);

  is_written = partition.world_size > 1 ? assign_writes(*this) : std::vector<bool>(tensors.size(), true);
  for (std::size_t id = 0; id < tensors.size(); ++id) {
    const std::uint64_t size = is_written[id] ? byte_size(tensors[id].dtype, tensors[id].shape) : 0;
    for (std::uint64_t offset = 0; offset < size; offset += chunk_bytes) {
      chunks.push_back({&tensors[id], offset, std::min<std::size_t>(chunk_bytes, size - offset)});
    }
    bytes += size;
  }
}

void Snapshot::stage(Staging& staging, Transfer& transfer, std::size_t workers) {
  staging.place(chunks);
  transfer.copy(chunks, Direction::out_of_tensor, workers);
  release_tensors();
}

void Snapshot::release_tensors() {
  for (TensorView& tensor : tensors) {
    tensor.data = nullptr;
    tensor.device.reset();
    tensor.owner.reset();
  }
  staged = true;
}

// A tensor's owner may be an object of the framework, which only the training thread may drop.
void Snapshot::release_trainer(Handover& trainer) {
  if (!staged) trainer.run([this] { release_tensors(); });
  trainer.end();
}

}  // namespace ckpt::internal
