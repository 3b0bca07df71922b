#include "formats/pt/unpickle.hpp"

#include <algorithm>
#include <unordered_set>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

Value placeholder_of(PickledCall call) {
  Map object{{"class", call.name}};
  if (!call.arguments.empty()) object.set("arguments", Tuple{std::move(call.arguments)});
  if (call.state) object.set("state", std::move(*call.state));
  if (!call.items.empty()) object.set("items", std::move(call.items));
  if (call.entries) object.set("entries", std::move(*call.entries));
  return Tagged(object_tag, std::move(object));
}

std::uint64_t size_of_scalar(const Value& scalar) {
  if (const auto* text = scalar.get_if<std::string>()) return text->size();
  if (const auto* bytes = scalar.get_if<Bytes>()) return bytes->size();
  return scalar.get_if<Tagged>() ? size_of_scalar(scalar.as<Tagged>().value()) : 0;
}

// Converts a pickle's nodes to a tree. `path_` holds the nodes that are being converted, to detect cycles.
class Unpickler {
 public:
  // A shared node is converted again at each use, so a few bytes could expand to a tree of any size. The
  // number of nodes and bytes is therefore limited in proportion to the pickle's size.
  Unpickler(const Pickle& pickle, const FindStorage& find_storage, ForeignFile& file)
      : find_storage_(find_storage),
        file_(file),
        nodes_left_(std::min(limits::pickle_objects, 100'000 + 16 * pickle.bytes)),
        bytes_left_((16 << 20) + 16 * pickle.bytes) {}

  Value convert(const PickleNode& node) {
    const std::uint64_t bytes = size_of_scalar(node.scalar);
    if (nodes_left_-- == 0 || bytes > bytes_left_)
      fail(ErrorCode::unsupported, "its pickle repeats objects until they are far larger than the file");
    bytes_left_ -= bytes;
    if (node.kind == PickleNode::Kind::scalar) return node.scalar;
    if (!path_.insert(&node).second) return Tagged("pickle.cycle", {});
    if (std::ssize(path_) > limits::pickle_depth)
      fail(ErrorCode::unsupported, "its pickle is nested over {} deep", limits::pickle_depth);
    Value value = convert_compound(node);
    path_.erase(&node);
    return value;
  }

 private:
  List convert_all(const std::vector<PickleNode*>& nodes) {
    List values;
    values.reserve(nodes.size());
    for (const PickleNode* node : nodes) values.push_back(convert(*node));
    return values;
  }

  Value convert_entries(const std::vector<PickleNode*>& entries) {
    List pairs;
    for (std::size_t next = 0; next < entries.size(); next += 2)
      pairs.emplace_back(Tuple{convert_all({entries[next], entries[next + 1]})});
    return dict_of(std::move(pairs));
  }

  Value convert_compound(const PickleNode& node) {
    using Kind = PickleNode::Kind;
    switch (node.kind) {
      case Kind::list:
        return convert_all(node.items);
      case Kind::tuple:
        return Tuple{convert_all(node.items)};
      case Kind::set:
        return Tagged("python.set", convert_all(node.items));
      case Kind::frozenset:
        return Tagged("python.frozenset", convert_all(node.items));
      case Kind::dict:
        return convert_entries(node.entries);
      case Kind::call:
        return convert_call(node);
      case Kind::persistent:
        return convert_persistent(convert(*node.items.at(0)));
      default:
        break;
    }
    const auto& name = node.scalar.as<std::string>();
    const bool is_dtype = name.starts_with("torch.") && dtype_named(name.substr(6));
    return is_dtype ? Tagged("torch.dtype", name.substr(6)) : Tagged(global_tag, name);
  }

  // A persistent id is usually ("storage", type, key, device, elements), to which the legacy form may add a
  // view within the storage. It can also be ("module", class, ...), a class that was saved with its source
  // code.
  Value convert_persistent(const Value& id) {
    const List& fields = sequence_of(id);
    if (fields.size() >= 2 && fields[0] == Value("module")) return fields[1];
    const auto dtype = fields.size() >= 5
                           ? dtype_of_storage(untagged(fields[1], global_tag).as<std::string>())
                           : std::nullopt;
    if (!dtype) fail(ErrorCode::unsupported, "its pickle refers to a storage of an unknown kind");
    Shape shape{fields[4].as<std::int64_t>()};
    const auto bytes = checked_byte_size(*dtype, shape);
    if (!bytes) fail(ErrorCode::damaged, "a storage has an impossible size");
    Source storage = find_storage_(fields[2].as<std::string>(), *bytes);
    std::int64_t offset = 0;
    if (fields.size() > 5 && !fields[5].is_none()) {
      const List& view = sequence_of(fields[5]);
      if (view.size() != 3) fail(ErrorCode::damaged, "a view of a storage is broken");
      offset = view[1].as<std::int64_t>();
      shape[0] = view[2].as<std::int64_t>();
    }
    return file_.add({std::move(storage), *dtype, std::move(shape), {}, offset});
  }

  Value convert_call(const PickleNode& node) {
    const Value callee = convert(*node.callee);
    const auto* tagged = callee.get_if<Tagged>();
    PickledCall call{tagged && tagged->tag() == global_tag ? tagged->value().as<std::string>()
                                                           : describe(callee)};
    call.arguments = node.arguments->kind == PickleNode::Kind::tuple ? convert_all(node.arguments->items)
                                                                     : List{convert(*node.arguments)};
    if (node.state) call.state = convert(*node.state);
    call.items = convert_all(node.items);
    if (!node.entries.empty()) call.entries = convert_entries(node.entries);
    // Protocol 1 creates an instance by calling _reconstructor(class, base class, value of the base class).
    if ((call.name == "copy_reg._reconstructor" || call.name == "copyreg._reconstructor") &&
        call.arguments.size() == 3) {
      call.name = untagged(call.arguments[0], global_tag).as<std::string>();
      call.arguments = call.arguments[2].is_none() ? List{} : List{call.arguments[2]};
    }
    if (auto value = torch_value_of(call, file_)) return std::move(*value);
    try {
      if (auto value = python_value_of(call)) return std::move(*value);
      if (auto value = numpy_value_of(call, file_)) return std::move(*value);
    } catch (const Error&) {
      // Ignored: the call becomes a placeholder, which keeps all of its data.
    }
    return placeholder_of(std::move(call));
  }

  const FindStorage& find_storage_;
  ForeignFile& file_;
  std::uint64_t nodes_left_;
  std::uint64_t bytes_left_;
  std::unordered_set<const PickleNode*> path_;
};

}  // namespace

Value unpickle(const Pickle& pickle, const FindStorage& find_storage, ForeignFile& file) {
  try {
    return Unpickler(pickle, find_storage, file).convert(*pickle.root);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::mismatch) throw;
    fail(ErrorCode::damaged, "its pickle describes a tensor wrongly: {}", error.what());
  }
}

Value dict_of(List pairs) {
  Map map;
  for (const Value& pair : pairs) {
    const List& items = sequence_of(pair);
    if (items.size() != 2) fail(ErrorCode::mismatch, "{} is not a pair", describe(pair));
    if (const auto* text = items[0].get_if<std::string>()) {
      map.set(*text, items[1]);
    } else if (const auto* number = items[0].get_if<std::int64_t>()) {
      map.set(*number, items[1]);
    } else {
      return Tagged("python.dict", std::move(pairs));
    }
  }
  return map;
}

const Value& argument_of(const List& arguments, std::size_t position) {
  if (position >= arguments.size()) fail(ErrorCode::mismatch, "an argument is missing");
  return arguments[position];
}

const List& sequence_of(const Value& value) {
  return value.get_if<List>() ? value.as<List>() : value.as<Tuple>().items;
}

Shape shape_of(const Value& value) {
  Shape shape;
  for (const Value& length : sequence_of(value.get_if<Tagged>() ? untagged(value, "torch.Size") : value))
    shape.push_back(length.as<std::int64_t>());
  return shape;
}

const Value& untagged(const Value& value, std::string_view tag) {
  const auto& tagged = value.as<Tagged>();
  if (tagged.tag() != tag) fail(ErrorCode::mismatch, "{} is not a {}", describe(value), tag);
  return tagged.value();
}

}  // namespace ckpt::internal
