#include "pipeline/rank_output.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <utility>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/box.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "pipeline/written.hpp"

namespace ckpt::internal {
namespace {

// Copies the records of the tensors that `tree` refers to into `to`, each once. Returns the tree with their
// new positions.
Value copy_records(const Value& tree, const std::vector<TensorRecord>& from, std::vector<TensorRecord>& to) {
  std::unordered_map<std::size_t, std::size_t> places;
  return map_leaves(tree, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
    const auto* tensor = leaf.get_if<SavedTensor>();
    if (!tensor) return leaf;
    const auto [place, is_new] = places.try_emplace(tensor->id, to.size());
    if (is_new) to.push_back(from.at(tensor->id));
    return SavedTensor{.id = place->second};
  });
}

}  // namespace

Value encode_rank_output(const Written& written, const NamedTensorIds& named_tensors, const Map& own) {
  List named;
  for (const auto& [name, id] : named_tensors) named.emplace_back(Tuple{{name, SavedTensor{.id = id}}});
  std::vector<TensorRecord> tensors;
  const Value tree = copy_records(Map{{"boxes", std::move(named)}, {"own", own}}, written.tensors, tensors);
  std::vector<std::string> names;
  List sizes;
  for (const FileEntry& file : written.files) {
    names.push_back(file.name);
    sizes.emplace_back(file.size);
  }
  const std::string index = encode_index(names, tensors, encode_trees(tree, {}), written.stale);
  const ByteSpan bytes = bytes_of(index);
  return Map{{"index", Bytes(bytes.begin(), bytes.end())},
             {"sizes", std::move(sizes)},
             {"stale", written.stale.size()},
             {"has_nan", written.has_nan}};
}

void MergedOutputs::add(const Map& output) {
  const auto& bytes = output.at("index").as<Bytes>();
  Index index = parse_index({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, Coverage::partial);
  for (TensorRecord& tensor : index.tensors) {
    for (Piece& piece : tensor.pieces) piece.file += written.files.size();
  }
  const List& sizes = output.at("sizes").as<List>();
  for (std::size_t file = 0; file < index.files.size(); ++file)
    written.files.push_back(
        {index.files[file], static_cast<std::uint64_t>(sizes.at(file).as<std::int64_t>())});
  const std::int64_t stale =
      std::clamp<std::int64_t>(output.at("stale").as<std::int64_t>(), 0, std::ssize(index.tensors));
  written.stale.insert(written.stale.end(), index.tensors.end() - stale, index.tensors.end());
  written.has_nan |= output.at("has_nan").as<bool>();
  const Map& tree = index.state.as<Map>();
  own.push_back(copy_records(tree.at("own"), index.tensors, written.tensors).as<Map>());
  for (const Value& entry : tree.at("boxes").as<List>()) {
    const auto& name = entry.as<Tuple>().items.at(0).as<std::string>();
    TensorRecord& part = index.tensors[entry.as<Tuple>().items.at(1).as<SavedTensor>().id];
    const auto [id, is_new] = ids_.try_emplace(name, written.tensors.size());
    if (is_new) written.tensors.push_back({part.dtype, part.shape, {}});
    TensorRecord& tensor = written.tensors[id->second];
    if (tensor.dtype != part.dtype || tensor.shape != part.shape)
      fail(ErrorCode::mismatch, "{} has another shape or dtype on rank {}", name, own.size() - 1);
    std::ranges::move(part.pieces, std::back_inserter(tensor.pieces));
  }
}

// This repeats a reader's checks, so that a checkpoint that a reader would refuse is never committed.
MergedOutputs::MergedOutputs(const List& outputs) {
  for (const Value& output : outputs) add(output.as<Map>());
  if (written.files.size() > limits::files ||
      written.tensors.size() + written.stale.size() > limits::tensors) {
    fail(ErrorCode::invalid_argument, "{} data files with {} tensors are more than a checkpoint can hold",
         written.files.size(), written.tensors.size());
  }
  std::string_view current = "the data";
  try {
    check_chunks_fill_files(written.tensors, written.files, written.stale);
    for (const auto& [name, id] : ids_) {
      current = name;
      std::vector<Piece>& pieces = written.tensors[id].pieces;
      if (pieces.size() > limits::pieces_per_tensor)
        fail(ErrorCode::damaged, "it has {} pieces", pieces.size());
      std::ranges::sort(pieces, {}, &Piece::offset);
      check_pieces_fill(pieces, written.tensors[id].shape);
    }
  } catch (const Error& error) {
    fail(ErrorCode::mismatch, "the ranks' parts of {} do not fit together: {}", current, error.what());
  }
}

SavedTensor MergedOutputs::named(const std::string& name) const {
  const auto found = ids_.find(name);
  if (found == ids_.end()) fail(ErrorCode::mismatch, "no rank has written {}", name);
  return {.id = found->second};
}

}  // namespace ckpt::internal
