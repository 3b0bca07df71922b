#include "pipeline/snapshot.hpp"

#include <algorithm>
#include <functional>
#include <memory_resource>
#include <queue>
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
#include "pipeline/strided_copy.hpp"

namespace ckpt::internal {
namespace {

// Finds tied tensors. Few tensors start at the same address, so only those are compared in full.
class Ties {
 public:
  Ties(const Snapshot& snapshot, std::size_t count) : snapshot_(snapshot), ids_(count, &memory_) {}

  // Returns the position of the snapshot's tensor that `view` is tied to. If there is none, that is the
  // position which `view` will get.
  std::size_t id_for(const TensorView& view) {
    const std::size_t next = snapshot_.tensors.size();
    if (element_count(view.shape) == 0 || (snapshot_.partition.prepartitioned && view.shard)) return next;
    for (auto [found, end] = ids_.equal_range(view.data); found != end; ++found) {
      const TensorView& other = snapshot_.tensors[found->second];
      const bool is_same_scope = snapshot_.partition.world_size == 1 || other.per_rank == view.per_rank;
      if (is_same_scope && tie_key(other) == tie_key(view)) return found->second;
    }
    ids_.emplace(view.data, next);
    return next;
  }

 private:
  const Snapshot& snapshot_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_multimap<const void*, std::size_t> ids_;
};

std::size_t count_tensors(const Map& state) {
  std::size_t count = 0;
  for (const auto& [name, part] : state)
    for_each_leaf(part, "",
                  [&](const std::string&, const Value& leaf) { count += leaf.get_if<TensorView>() ? 1 : 0; });
  return count;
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

void cut_into_chunks(Snapshot& snapshot) {
  std::vector<std::size_t> written;
  written.reserve(snapshot.tensors.size());
  for (std::size_t id = 0; id < snapshot.is_written.size(); ++id) {
    if (!snapshot.is_written[id]) continue;
    const std::vector<Box> boxes = boxes_to_stream(snapshot.tensors[id]);
    if (boxes.empty()) written.push_back(id);
    for (const Box& box : boxes) {
      TensorView part = part_of(snapshot.tensors[id], box);
      part.shard = {snapshot.tensors[id].whole_shape(), box.offset};
      written.push_back(snapshot.tensors.size());
      snapshot.tensors.push_back(std::move(part));
      snapshot.wholes.push_back(id);
    }
  }
  std::ranges::sort(written);
  snapshot.chunks.reserve(written.size());
  for (const std::size_t id : written) {
    const TensorView& tensor = snapshot.tensors[id];
    const std::uint64_t size = byte_size(tensor.dtype, tensor.shape);
    for (std::uint64_t offset = 0; offset < size; offset += chunk_bytes)
      snapshot.chunks.push_back({&tensor, offset, std::min<std::size_t>(chunk_bytes, size - offset)});
    snapshot.bytes += size;
  }
}

}  // namespace

// Training waits for this, and a state may have many thousands of tensors. So the tree is changed in place,
// and its views are moved out of it.
Snapshot::Snapshot(Map live_state, const Value& run_config, Partition own_partition)
    : partition(own_partition), config(run_config) {
  const std::size_t count = count_tensors(live_state);
  tensors.reserve(count);
  Ties ties(*this, count);
  std::unordered_set<std::string> taken_names;
  const auto number_tensor = [&](const std::string& path, Value& leaf) {
    if (leaf.get_if<SavedTensor>())
      fail(ErrorCode::invalid_argument,
           "{} is a SavedTensor, which holds no data; load it before you save it", path);
    auto* view = edit_if<TensorView>(leaf);
    if (!view) return;
    with_context(path, [&] { validate(*view); });
    if (partition.world_size == 1 && !partition.prepartitioned && view->whole_shape() != view->shape)
      fail(ErrorCode::invalid_argument, "{} is a shard, which only all ranks together can save", path);
    const std::size_t id = ties.id_for(*view);
    if (id < tensors.size()) {
      tensors[id].steady &= view->steady;
    } else {
      tensors.push_back(std::move(*view));
      if (partition.world_size > 1) {
        std::string& name = names.emplace_back(path);
        // Paths can collide: the keys 1 and "1" give the same one.
        while (!taken_names.insert(name).second) name += "'";
      }
    }
    leaf = SavedTensor{.id = id};
  };
  Value tree = std::move(live_state);
  for (const auto& [name, entry] : tree.as<Map>()) {
    const std::string part = to_string(name);
    auto& value = const_cast<Value&>(entry);  // `tree` is not const, and owns it.
    if (!partition.prepartitioned && is_scattered(value)) value = take_boxes(*this, part, value);
    edit_leaves(value, part, number_tensor);
  }
  if (tensors.size() > limits::tensors) {
    fail(ErrorCode::invalid_argument, "the state has {} tensors; the limit is {}", tensors.size(),
         limits::tensors);
  }
  trees = encode_trees(tree, config);
  state = std::move(*edit_if<Map>(tree));
  is_written = partition.world_size > 1 ? assign_writes(*this) : std::vector<bool>(tensors.size(), true);
  cut_into_chunks(*this);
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
