#include "formats/dcp/metadata.hpp"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/wire.hpp"
#include "formats/pt/pickle.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

using NodeKind = PickleNode::Kind;

// The path of a leaf must leave room in a tree for the nesting of the value itself.
constexpr std::size_t max_path_length = limits::tree_depth / 2;

// Returns null if the object has no such attribute, or if that is None.
const PickleNode* find_attribute(const PickleNode& object, std::string_view name) {
  if (object.kind != NodeKind::call) fail(ErrorCode::mismatch, "an object is missing");
  constexpr std::size_t most_entries = 64;
  const std::size_t count = object.state ? std::min(object.state->entries.size(), most_entries) : 0;
  for (std::size_t next = 0; next < count; next += 2) {
    const auto* key = object.state->entries[next]->scalar.get_if<std::string>();
    const PickleNode* value = object.state->entries[next + 1];
    if (key && *key == name)
      return value->kind == NodeKind::scalar && value->scalar.is_none() ? nullptr : value;
  }
  return nullptr;
}

const PickleNode& attribute(const PickleNode& object, std::string_view name) {
  if (const PickleNode* found = find_attribute(object, name)) return *found;
  fail(ErrorCode::mismatch, "an object lacks its {}", name);
}

// Reads a torch.Size, which is pickled as a call with one tuple.
Shape lengths_in(const PickleNode& node) {
  const bool is_call = node.kind == NodeKind::call && node.arguments->items.size() == 1;
  const std::vector<PickleNode*>& items = (is_call ? *node.arguments->items[0] : node).items;
  if (items.size() > max_dimensions) fail(ErrorCode::mismatch, "a shape has {} dimensions", items.size());
  Shape lengths;
  for (const PickleNode* item : items) lengths.push_back(item->scalar.as<std::int64_t>());
  return lengths;
}

// The state of a TensorProperties is a tuple that begins with the dtype, or in older versions a dict.
DType dtype_in(const PickleNode& properties) {
  const bool is_tuple = properties.state && !properties.state->items.empty();
  const auto& name =
      (is_tuple ? *properties.state->items[0] : attribute(properties, "dtype")).scalar.as<std::string>();
  const auto dtype = name.starts_with("torch.") ? dtype_named(name.substr(6)) : std::nullopt;
  if (!dtype) fail(ErrorCode::unsupported, "the dtype {} is unknown", name);
  return *dtype;
}

bool lies_within(const Box& box, const Shape& whole) {
  if (box.offset.size() != whole.size() || box.shape.size() != whole.size()) return false;
  for (std::size_t d = 0; d < whole.size(); ++d) {
    if (box.offset[d] < 0 || box.shape[d] < 0 || box.shape[d] > whole[d] - box.offset[d]) return false;
  }
  return true;
}

// Walks the pickle's nodes directly, because a job of many ranks has millions of them.
//
// Invariant: a pickle may use one object many times, so all that is copied from it counts against a budget in
// proportion to its size.
class MetadataParser {
 public:
  explicit MetadataParser(const Pickle& pickle)
      : root_(*pickle.root), budget_((1 << 20) + 16 * pickle.bytes) {}

  DcpMetadata run() && {
    const std::vector<PickleNode*>& places = attribute(root_, "storage_data").entries;
    for (std::size_t next = 0; next < places.size(); next += 2) {
      const PickleNode* offset = find_attribute(*places[next], "offset");
      places_[{text_in(attribute(*places[next], "fqn")), offset ? counted_lengths_in(*offset) : Shape()}] =
          places[next + 1];
    }
    const std::vector<PickleNode*>& leaves = attribute(root_, "state_dict_metadata").entries;
    for (std::size_t next = 0; next < leaves.size(); next += 2)
      leaves_[text_in(*leaves[next])] = leaves[next + 1];
    // Only the planner's table has the order of the state dict. Some planners do not write it.
    if (const PickleNode* paths = find_attribute(root_, "planner_data")) {
      for (std::size_t next = 0; next < paths->entries.size(); next += 2) {
        if (paths->entries[next]->scalar.get_if<std::string>())
          add_item(text_in(*paths->entries[next]), paths->entries[next + 1]->items);
      }
    }
    for (std::size_t next = 0; next < leaves.size(); next += 2)
      add_item(text_in(*leaves[next]), {leaves[next]});
    return std::move(metadata_);
  }

 private:
  void spend(std::uint64_t bytes) {
    if (bytes >= budget_)
      fail(ErrorCode::unsupported, "its pickle repeats objects until they are far larger than the file");
    budget_ -= bytes + 1;
  }

  const std::string& text_in(const PickleNode& node) {
    spend(node.scalar.as<std::string>().size());
    return node.scalar.as<std::string>();
  }

  Shape counted_lengths_in(const PickleNode& node) {
    Shape lengths = lengths_in(node);
    spend(sizeof(std::int64_t) * lengths.size());
    return lengths;
  }

  // Does nothing if that item has been added, or has no data.
  void add_item(const std::string& name, const std::vector<PickleNode*>& path) {
    const auto leaf = leaves_.extract(name);
    if (!leaf) return;
    if (path.empty() || path.size() > max_path_length)
      fail(ErrorCode::unsupported, "{} is nested {} deep", name, path.size());
    DcpItem& item = metadata_.items.emplace_back(DcpItem{name});
    for (const PickleNode* key : path) {
      const auto* position = key->scalar.get_if<std::int64_t>();
      item.path.push_back(position ? Key(*position) : Key(text_in(*key)));
    }
    with_context(name, [&] {
      if (find_attribute(*leaf.mapped(), "chunks")) {
        item.tensor = tensor_of(name, *leaf.mapped());
      } else {
        item.extent = extent_of(name, {});
      }
    });
  }

  DcpTensor tensor_of(const std::string& name, const PickleNode& node) {
    DcpTensor tensor{dtype_in(attribute(node, "properties")), counted_lengths_in(attribute(node, "size"))};
    if (!checked_byte_size(tensor.dtype, tensor.shape)) fail(ErrorCode::damaged, "its shape is impossible");
    for (const PickleNode* chunk : attribute(node, "chunks").items) {
      const Box box{counted_lengths_in(attribute(*chunk, "offsets")),
                    counted_lengths_in(attribute(*chunk, "sizes"))};
      // A rank that is left with no rows has an empty shard, at any offset.
      if (std::ranges::count(box.shape, 0) > 0) continue;
      if (!lies_within(box, tensor.shape)) fail(ErrorCode::damaged, "a shard lies outside of it");
      if (tensor.shards.size() == limits::pieces_per_tensor)
        fail(ErrorCode::unsupported, "it has over {} shards", limits::pieces_per_tensor);
      const DcpShard& shard = tensor.shards.emplace_back(DcpShard{box, extent_of(name, box.offset)});
      if (shard.extent.size < byte_size(tensor.dtype, box.shape))
        fail(ErrorCode::damaged, "a shard has only {} bytes", shard.extent.size);
    }
    check_pieces_fill(tensor.shards, tensor.shape);
    return tensor;
  }

  DcpExtent extent_of(const std::string& name, const Shape& offset) {
    spend(name.size());
    const auto place = places_.extract({name, offset});
    if (!place) fail(ErrorCode::damaged, "no file is given for a part of it");
    const PickleNode& info = *place.mapped();
    if (const PickleNode* steps = find_attribute(info, "transform_descriptors");
        steps && !steps->items.empty())
      fail(ErrorCode::unsupported, "it was saved through the extension {}, which can't be read",
           describe(steps->items[0]->scalar));
    const std::string& file = text_in(attribute(info, "relative_path"));
    if (!is_plain_name(file))
      fail(ErrorCode::damaged, "the file '{}' is not in the checkpoint's folder", file);
    const auto [number, is_new] = file_numbers_.try_emplace(file, metadata_.files.size());
    if (is_new) metadata_.files.push_back(file);
    const auto count = [&](std::string_view field) {
      return static_cast<std::uint64_t>(attribute(info, field).scalar.as<std::int64_t>());
    };
    return {number->second, count("offset"), count("length")};
  }

  const PickleNode& root_;
  std::uint64_t budget_;
  std::map<std::pair<std::string_view, Shape>, const PickleNode*> places_;
  std::map<std::string_view, const PickleNode*> leaves_;
  std::map<std::string_view, std::size_t> file_numbers_;
  DcpMetadata metadata_;
};

}  // namespace

DcpMetadata parse_dcp_metadata(const Source& source) try {
  Cursor cursor(source);
  const Pickle pickle = parse_pickle(cursor);
  return MetadataParser(pickle).run();
} catch (const Error& error) {
  if (error.code() != ErrorCode::mismatch) throw;
  fail(ErrorCode::damaged, "it is not laid out as Distributed Checkpoint does it: {}", error.what());
}

}  // namespace ckpt::internal
