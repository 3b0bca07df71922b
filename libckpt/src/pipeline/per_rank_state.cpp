#include "pipeline/per_rank_state.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "formats/fail.hpp"
#include "formats/native/tree_codec.hpp"
#include "formats/native/wire.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t sampled_bytes = 256;

void for_each_tensor(const Snapshot& snapshot, const Key& part,
                     const std::function<void(const std::string&, const Value&, const TensorView&)>& visit) {
  for_each_leaf(snapshot.state.at(part), to_string(part), [&](const std::string& path, const Value& leaf) {
    if (const auto* tensor = leaf.get_if<SavedTensor>()) visit(path, leaf, snapshot.tensors[tensor->id]);
  });
}

}  // namespace

Map sample_replicas(const Snapshot& snapshot) {
  std::deque<Bytes> heads;
  std::vector<Slice> slices;
  std::vector<std::size_t> ends;
  for (const auto& [name, part] : snapshot.state) {
    for_each_tensor(snapshot, name, [&](const std::string&, const Value&, const TensorView& tensor) {
      const std::size_t size = std::min<std::uint64_t>(byte_size(tensor.dtype, tensor.shape), sampled_bytes);
      if (size > 0 && !tensor.shard && !tensor.per_rank)
        slices.push_back({&tensor, 0, size, heads.emplace_back(size).data()});
    });
    ends.push_back(slices.size());
  }
  Transfer().copy(slices, Direction::out_of_tensor, 1);
  Map samples;
  std::size_t next = 0;
  for (const auto& [name, part] : snapshot.state) {
    std::vector<Hash128> hashes;
    for (; next < ends[samples.size()]; ++next) hashes.push_back(hash_of(heads[next]));
    samples.set(name, combine(hashes)[0]);
  }
  return samples;
}

Map digests_of(const Snapshot& snapshot, const Map& samples) {
  Map digests;
  for (const auto& [name, part] : snapshot.state) {
    WireWriter layout;
    for_each_tensor(snapshot, name, [&](const std::string& path, const Value&, const TensorView& tensor) {
      if (!is_global(tensor)) return;
      layout.text(path);
      layout.text(describe(SavedTensor{.dtype = tensor.dtype, .shape = tensor.whole_shape()}));
    });
    const Value plain = map_leaves(part, "", [](const std::string& /*path*/, const Value& leaf) {
      return leaf.get_if<SavedTensor>() ? Value("a tensor") : leaf;
    });
    WireWriter values;
    write_tree(values, plain);
    const Value* sample = samples.find(name);
    digests.set(name, Map{{"layout", layout.bytes.empty() ? Value() : checksum_of(bytes_of(layout.bytes))},
                          {"plain", checksum_of(bytes_of(values.bytes))},
                          {"sample", sample ? *sample : Value()}});
  }
  return digests;
}

PerRankState per_rank_state(const Snapshot& snapshot, const Map& samples, const Map& leaders_digests) {
  const Map digests = digests_of(snapshot, samples);
  const auto field = [](const Map& all, const Key& part, const char* name) {
    return all.find(part) ? all.at(part).as<Map>().at(name) : Value();
  };
  for (const Map* all : {&digests, &leaders_digests}) {
    for (const auto& [name, digest] : *all) {
      if (field(digests, name, "layout") == field(leaders_digests, name, "layout")) continue;
      fail(ErrorCode::mismatch, "'{}' has other tensors than on rank 0; track it per rank", to_string(name));
    }
  }
  PerRankState own;
  for (const auto& [name, part] : snapshot.state) {
    Map tensors;
    for_each_tensor(snapshot, name,
                    [&](const std::string& path, const Value& leaf, const TensorView& tensor) {
                      if (!is_global(tensor)) tensors.set(path, leaf);
                    });
    const bool plain_differs = field(digests, name, "plain") != field(leaders_digests, name, "plain");
    if (field(digests, name, "layout").is_none()) {
      if (plain_differs || tensors.size() > 0) own.values.set(name, part);
      continue;
    }
    for (const auto& [path, tensor] : tensors) own.values.set(path, tensor);
    const Value ours = field(digests, name, "sample"), theirs = field(leaders_digests, name, "sample");
    if (plain_differs || (!ours.is_none() && !theirs.is_none() && ours != theirs))
      own.differing.push_back(to_string(name));
  }
  return own;
}

Map state_of_rank(const Map& saved, int rank) {
  const Map* ranks = saved.find(ranks_name) ? ranks_in(saved.at(ranks_name)) : nullptr;
  if (!ranks) return saved;
  const Map own = ranks->find(rank) ? ranks->at(rank).as<Map>() : Map();
  Map state;
  for (const auto& [name, part] : saved) {
    if (name == Key(ranks_name) || own.find(name)) continue;
    state.set(name, map_leaves(part, to_string(name), [&](const std::string& path, const Value& leaf) {
                return own.find(path) ? own.at(path) : leaf;
              }));
  }
  for (const auto& [path, value] : own) {
    if (to_string(path).find('.') == std::string::npos) state.set(path, value);
  }
  return state;
}

}  // namespace ckpt::internal
