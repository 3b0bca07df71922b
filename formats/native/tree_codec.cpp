#include "formats/native/tree_codec.hpp"

#include <bit>

#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

enum class Tag : std::uint8_t { none, no, yes, integer, real, text, bytes, list, tuple, map, tagged, tensor };

// Enforces the limits on a tree's depth and number of nodes. The writer and the reader both use it, so
// whatever was written can be read.
class TreeLimits {
 public:
  explicit TreeLimits(ErrorCode code) : code_(code) {}

  void count_node(int depth) {
    if (depth > limits::tree_depth)
      fail(code_, "the tree is nested deeper than {} levels", limits::tree_depth);
    if (++nodes_ > limits::tree_nodes) {
      fail(code_, "the tree has more than {} nodes; keep long lists in tensors", limits::tree_nodes);
    }
  }

 private:
  ErrorCode code_;
  std::uint64_t nodes_ = 0;
};

class TreeWriter {
 public:
  explicit TreeWriter(WireWriter& wire) : wire_(wire) {}

  void write(const Value& value, int depth) {
    limits_.count_node(depth);
    std::visit(
        Overloaded{
            [&](std::monostate) { begin(Tag::none); },
            [&](bool flag) { begin(flag ? Tag::yes : Tag::no); },
            [&](std::int64_t number) { begin(Tag::integer).varint(zigzag(number)); },
            [&](double number) { begin(Tag::real).fixed64(std::bit_cast<std::uint64_t>(number)); },
            [&](const std::string& text) { begin(Tag::text).text(text); },
            [&](const Bytes& bytes) {
              begin(Tag::bytes).text({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
            },
            [&](const List& list) { write_items(Tag::list, list, depth); },
            [&](const Tuple& tuple) { write_items(Tag::tuple, tuple.items, depth); },
            [&](const Map& map) { write_map(map, depth); },
            [&](const Tagged& tagged) {
              begin(Tag::tagged).text(tagged.tag());
              write(tagged.value(), depth + 1);
            },
            [&](const SavedTensor& tensor) { begin(Tag::tensor).varint(tensor.id); },
            [&](const TensorView&) { fail(ErrorCode::invalid_argument, "a tensor is not allowed here"); },
        },
        value.node());
  }

 private:
  static std::uint64_t zigzag(std::int64_t number) {
    return static_cast<std::uint64_t>(number) << 1 ^ static_cast<std::uint64_t>(number >> 63);
  }

  WireWriter& begin(Tag tag) {
    wire_.varint(static_cast<std::uint64_t>(tag));
    return wire_;
  }

  void write_items(Tag tag, const List& items, int depth) {
    begin(tag).varint(items.size());
    for (const Value& item : items) write(item, depth + 1);
  }

  void write_map(const Map& map, int depth) {
    begin(Tag::map).varint(map.size());
    for (const auto& [key, child] : map) {
      write(std::visit([](const auto& it) { return Value(it); }, key), depth + 1);
      write(child, depth + 1);
    }
  }

  WireWriter& wire_;
  TreeLimits limits_{ErrorCode::invalid_argument};
};

class TreeReader {
 public:
  TreeReader(WireReader& wire, const std::function<SavedTensor(std::uint64_t)>& tensor_with_id)
      : wire_(wire), tensor_with_id_(tensor_with_id) {}

  Value read(int depth) {
    limits_.count_node(depth);
    const std::uint64_t tag = wire_.varint();
    if (tag > static_cast<std::uint64_t>(Tag::tensor)) {
      fail(ErrorCode::unsupported, "it holds a node of type {}; use a newer libckpt", tag);
    }
    switch (static_cast<Tag>(tag)) {
      case Tag::none:
        break;
      case Tag::no:
        return false;
      case Tag::yes:
        return true;
      case Tag::integer: {
        const std::uint64_t zigzag = wire_.varint();
        return static_cast<std::int64_t>(zigzag >> 1 ^ (0 - (zigzag & 1)));
      }
      case Tag::real:
        return std::bit_cast<double>(wire_.fixed64());
      case Tag::text:
        return std::string(wire_.text());
      case Tag::bytes: {
        const ByteSpan bytes = bytes_of(wire_.text());
        return Bytes(bytes.begin(), bytes.end());
      }
      case Tag::list:
        return read_items(depth);
      case Tag::tuple:
        return Tuple{read_items(depth)};
      case Tag::map:
        return read_map(depth);
      case Tag::tagged: {
        std::string name(wire_.text());
        return Tagged(std::move(name), read(depth + 1));
      }
      case Tag::tensor:
        return tensor_with_id_(wire_.varint());
    }
    return {};
  }

 private:
  List read_items(int depth) {
    List items;
    for (auto left = wire_.count("items", limits::tree_nodes); left > 0; --left)
      items.push_back(read(depth + 1));
    return items;
  }

  Map read_map(int depth) {
    Map map;
    for (auto left = wire_.count("entries", limits::tree_nodes); left > 0; --left) {
      const Value node = read(depth + 1);
      const auto* number = node.get_if<std::int64_t>();
      if (!number && !node.get_if<std::string>()) fail(ErrorCode::damaged, "a key is {}", describe(node));
      Key key = number ? Key(*number) : Key(node.as<std::string>());
      if (map.find(key)) fail(ErrorCode::damaged, "the key {} occurs twice", describe(node));
      map.set(std::move(key), read(depth + 1));
    }
    return map;
  }

  WireReader& wire_;
  const std::function<SavedTensor(std::uint64_t)>& tensor_with_id_;
  TreeLimits limits_{ErrorCode::damaged};
};

}  // namespace

void write_tree(WireWriter& writer, const Value& tree) { TreeWriter(writer).write(tree, 0); }

Value read_tree(WireReader& reader, const std::function<SavedTensor(std::uint64_t)>& tensor_with_id) {
  return TreeReader(reader, tensor_with_id).read(0);
}

void write_head(WireWriter& writer, ContainerHead head) {
  writer.varint(static_cast<std::uint64_t>(Tag::list) + static_cast<std::uint64_t>(head.kind));
  writer.varint(head.size);
}

std::optional<ContainerHead> read_head(WireReader& reader) {
  WireReader ahead = reader;
  const std::uint64_t kind = ahead.varint() - static_cast<std::uint64_t>(Tag::list);
  if (kind > static_cast<std::uint64_t>(ContainerHead::Kind::map)) return std::nullopt;
  const ContainerHead head{static_cast<ContainerHead::Kind>(kind), ahead.count("items", limits::index_bytes)};
  reader = ahead;
  return head;
}

Value read_plain(WireReader& reader) {
  return read_tree(
      reader, [](std::uint64_t) -> SavedTensor { fail(ErrorCode::damaged, "a packed node holds a tensor"); });
}

Value unpacked(const Value& value) {
  const auto* tagged = value.get_if<Tagged>();
  const auto* bytes = tagged && tagged->tag() == packed_tag ? tagged->value().get_if<Bytes>() : nullptr;
  if (!bytes) return value;
  try {
    WireReader reader({reinterpret_cast<const char*>(bytes->data()), bytes->size()});
    return read_plain(reader);
  } catch (const Error&) {
    return value;
  }
}

}  // namespace ckpt::internal
